# A vLLM server that is restarted when it stalls, and never for starting slowly.
# The image needs initwatch in vLLM's Python: RUN pip install initwatch
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      containers:
        - name: server
          image: vllm-with-initwatch
          command:
            - initwatch
            - run
            - --stall-warn-sec=300
            - --ready-url=http://127.0.0.1:8000/health
            - --keep-watching
            - --metrics=0.0.0.0:9464
            - --log-format=json
            - --termination-log=/dev/termination-log
            - --report-dir=/report
            - --
          args: [vllm, serve, MODEL, --tensor-parallel-size, "4"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: initwatch, containerPort: 9464}
          # There is no startupProbe, since that would put a deadline on a start that is only slow.
          # /healthz is 200 while the job advances or idles, and 503 once it is stalled or has failed.
          livenessProbe:
            httpGet: {path: /healthz, port: initwatch}
            initialDelaySeconds: 30
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: report, mountPath: /report}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: report  # It outlives a restart of the container: kubectl exec POD -- initwatch explain /report
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
