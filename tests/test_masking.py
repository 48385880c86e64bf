"""What is hidden, and what must stay readable. SECRET stands where the secret is."""

import json
import random
import string
from urllib.parse import quote

import pytest

from initwatch._base import masking
from initwatch._base.formatting import clean
from initwatch._base.masking import command, mask, source_line
from initwatch._diagnosis.waits.syntax import calls_in

SECRETS = ["hunter2", "correct-horse.battery", "wJalrXUtnFEMI/K7MDENG+bPxRfiCY", "s3cr3t!$%"]


@pytest.fixture(autouse=True)
def _nothing_concealed(monkeypatch):
    monkeypatch.setattr(masking, "_values", ())


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "text",
    [
        "{'api_key': 'SECRET', 'model': 'llama'}",
        '{"accessToken": "SECRET"}',
        r"""ValueError('{\"client_secret\":\"SECRET\"}')""",
        "AWS_SECRET_ACCESS_KEY=SECRET aws s3 ls",
        "PGPASSWORD=SECRET",
        "Config(db_password=b'SECRET', port=5)",
        "password = SECRET",
        "env['HF_TOKEN'] = 'SECRET",
        "headers: X-Api-Key: SECRET",
        "Authorization: Bearer SECRET",
        "Authorization: Basic SECRET",
        "401 for url: https://store.example/w.bin?se=2030&sig=SECRET (retried)",
        "Max retries exceeded with url: /w.bin?X-Amz-Signature=SECRET",
        "could not reach postgres://admin:SECRET@db:5432/jobs",
        "failed: curl -u admin:SECRET host",
        "failed: tool --secret-key SECRET",
        "Command '['mysql', '-pSECRET', 'jobs']' returned non-zero exit status 1.",
        "Command 'login admin SECRET' timed out after 5 seconds",
        "could not run ['sshpass', '-p', 'SECRET', 'ssh']",
        "could not run ('sshpass', '-p', 'SECRET')",
        "CompletedProcess(args=['vault', 'login', 'SECRET'], returncode=1)",
        "No such file or directory: 'mysql -pSECRET jobs'",
        "authorization: token SECRET",
        "Cookie: theme=dark; session=SECRET",
        "{'api_keys': ['SECRET']}",
        "[('api_key', 'SECRET')]",
        "password   =   SECRET",
        "Server=db;Pwd=SECRET",
        "SSHPASS=SECRET",
        "Invalid API key: SECRET",
        "curl -uadmin:SECRET",
    ],
)
def test_a_secret_in_a_text_is_hidden(text, secret):
    shown = clean(text.replace("SECRET", secret).replace(f"AWS_{secret}", "AWS_SECRET"))
    assert secret[:5] not in shown and secret[-5:] not in shown and "***" in shown
    assert clean(shown) == shown


@pytest.mark.parametrize(
    "token",
    [
        "hf_QWErtyUIopASdfGHjkLZxcVBnm",
        "hf_abcdefghijklmnop",
        "sk-proj-4fJ9aa01bb",
        "ghp_16C7e42F292c6912E77",
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjMifQ.SflKxwRJSMeKKF2QT4fw",
        "0123456789abcdef0123456789abcdef01234567",
        "wJalrXUtnFEMI/K7MDENG/bPxRfiCY4kQ9zT2mWv",
        "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkq\nhkiG9w0BAQEFAASC",
    ],
)
@pytest.mark.parametrize("text", ["loader-{}", "invalid credentials ({})", "{}"])
def test_a_token_is_known_by_its_shape(text, token):
    if text.startswith("loader") and token[:3] in ("012", "wJa"):
        text = "loader {}"
    assert token[-8:] not in clean(text.format(token))


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'layers.0'",
        "AuthenticationError: the hub refused",
        "max_tokens=4096, eos_token_id=2, tokenizer: gpt2",
        "wait timeout after 10000ms, keys: /default_pg/0//cpu//0/1",
        "in hf_hub_download (hf_two_ranks.py:12): next_token = sample(logits)",
        "/root/.cache/huggingface/.locks/models--gpt2/0123456789abcdef0123456789abcdef01234567.lock",
        "/models/hf_Llama-3-8B/model-00001-of-00004.safetensors",
        "vllm-deployment-7d9f8b6c5d-x2x4k-worker-0",
        "Qwen2VLForConditionalGenerationModel",
        "ncclKernel_AllReduce_RING_LL_Sum_float16",
        "test_a_rank_that_is_pid_1_and_exits_with_1_is_not_ready",
        "tcp://auth-service:7700 and http://localhost:8000/health",
        "HF_TOKEN_PATH=/run/token",
        "export INITWATCH_TOKEN=$(openssl rand -hex 16)",
        "forward pass: CUDA out of memory",
        "Command 'nvcc' not found, but can be installed",
        "argument --api-key is required",
        "Unexpected key: model.layers.0.weight",
        "pin_memory=True I_MPI_PIN_DOMAIN=socket RAY_AUTH_MODE=disabled AUTH_SERVICE_HOST=10.0.0.1 PWD=/job",
        "RedHatAI/Qwen2-7B-W4A16-G128 on GPU-3f2a9c1e-7b4d-4e8a-9c2f-1a5b6d7e8f90",
        "hf_download_shard_001 > hf_Trainer_init on sk-gpu-node-001",
        "shapes ['a', 'b'] and [1, -1]",
    ],
)
def test_what_is_no_secret_stays(text):
    assert clean(text) == text


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    assert mask("said open-sesame") == "said open-sesame"
    for name, value in {
        "MY_API_KEY": "open-sesame",
        "DB_PASSWORD": "postgres",
        "KEY_DIR": "/etc/keys",
    }.items():
        monkeypatch.setenv(name, value)
    assert mask("said open-sesame, xopen-sesamex and postgres") == "said ***, x***x and ***"
    assert mask("/var/lib/postgres/a.lock in /etc/keys") == "/var/lib/postgres/a.lock in /etc/keys"
    assert clean("x" * 50 + "open-sesame", 58) == "x" * 50 + "***"


def test_so_it_is_when_it_has_been_quoted():
    masking.conceal(secret := "a\\b\"c/d+e f'")
    for quoted in (repr(secret), json.dumps(secret), quote(secret), quote(secret, safe="")):
        assert mask(quoted).strip("'\"") == "***"


def test_a_webhook_loses_its_last_part():
    assert (
        mask("https://hooks.example/T01/B02/q7Kd2LmX9aBv4TzR1cWy8NpE") == "https://hooks.example/T01/B02/***"
    )


def test_so_is_that_of_a_secret_option():
    masking.conceal_those_of(
        {}, ["serve", "--api-key", "first-one", "--token=second-one", "--model", "llama-3"]
    )
    assert mask("first-one second-one llama-3") == "*** *** llama-3"


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (
            ["/usr/bin/curl", "-H", "Authorization: Bearer X", "-u", "admin:X", "https://u:X@host/w?sig=X"],
            "curl -H *** -u *** https://***@host/w?***",
        ),
        (
            [
                "python3.11",
                "-u",
                "train",
                "--secret-key",
                "/X",
                "--lr=0.1",
                "--rank",
                "2",
                "--data=/mnt/c4",
                "X",
            ],
            "python3.11 -u train --secret-key *** --lr=*** --rank 2 --data=/mnt/c4 ***",
        ),
        (["python", "-m", "vllm.entrypoints.cli", "X", "Y"], "python -m vllm.entrypoints.cli ***"),
        (["bash", "-lc", "X"], "bash -l*** ***"),
        (["nvcc", "-c", "k.cu", "-DKEY=X", "-o", "build/k.o"], "nvcc -c k.cu -D*** -o build/k.o"),
        (["env", "A=X", "mysql", "-pX"], "env *** -p***"),
        (["aws", "/Jalr4UtnFEMIaK7MDeNGabPxRfiCY4kQ9zT2mWv"], "aws ***"),
        (["VLLM::Worker_TP1", ""], "VLLM::Worker_TP1"),
        (["worker: /bin/tool --password X"], "worker: /bin/tool --password ***"),
    ],
)
def test_of_a_command_only_the_program_the_script_and_paths_are_shown(words, shown):
    assert clean(command(words)) == shown


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ('password = "abc"; wait()', 'password = "***"; wait()'),
        ("login('admin', 'hunter2', pin=1234)  # or hunter3", 'login("***", "***", pin="***")'),
        ("os.system(f'curl -u admin:{x}X')", 'os.system("***")'),
        ("connect('''it's secret''', \"cut of", 'connect("***", "***"'),
        ("get('https://u:X@host/w?sig=X')", "get('https://***@host/w?***')"),
        ("token = comm.recv(source=1, tag=11)", None),
        ('dist.init_process_group("nccl"); open(f"{base}/w-{n}.bin", "rb"); time.sleep(3600)', None),
    ],
)
def test_of_a_source_line_only_the_code_and_paths_are_shown(code, shown):
    assert source_line(code) == (shown or code) == source_line(source_line(code))
    assert [call.name for call in calls_in(source_line(code))] == [call.name for call in calls_in(code)]


def test_fuzz_no_value_of_a_command_or_a_string_is_shown():
    chance = random.Random(19)
    for _ in range(2000):
        letters = string.ascii_letters + string.digits + "_-+=:@!%^&*"
        secret = chance.choice(string.ascii_letters) + "".join(
            chance.choices(letters, k=chance.randint(7, 40))
        )
        before = chance.choice(["-p", "--anything", "login", "/etc/x"])
        assert secret not in command(["tool", before, secret, f"--other={secret}", f"-x{secret}"])
        assert secret not in source_line(f"call({before!r}, name={secret!r})")
