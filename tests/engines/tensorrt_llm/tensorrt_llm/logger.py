import os


class Logger:
    def warning(self, *words):
        os.write(2, " ".join(["[TRT-LLM] [W]", *words, "\n"]).encode())

    def error(self, *words):
        os.write(2, " ".join(["[TRT-LLM] [E]", *words, "\n"]).encode())


logger = Logger()
