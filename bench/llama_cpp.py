"""Export a model directory as GGUF, and compare its outputs in llama.cpp with transformers'.

    python bench/llama_cpp.py runs/mine/model --precision bf16 q8_0

llama-server and llama-quantize have to be on PATH. transformers computes in float32. llama.cpp
rounds activations to the weights' dtype, so each file is also run upcast to float32: any remaining
difference is caused by the file.
"""

import argparse
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from burnish.exporting.gguf import write_gguf
from burnish.recipe.commands import K_QUANTS

TEXTS = [
    "Hello there, world! It's what they've said; I'LL see.",
    "1 22 333 4444 1234567890 3.14159 1,000,000 x86_64 2024-01-31",
    "one  two   three\t\tfour \n\n five\r\nsix    ",
    "sums:  12 and   345\n\n6",
    "naïve café Ünïcödé Привет, мир! Γειά مرحبا नमस्ते",
    "日本語のテキスト。中文 한국어 🙂 👩‍👩‍👧 ½ ² ٣",
    "def f(x):\n    return {'a': x ** 2}  # getHTTPResponse a/b/\n",
    "the cat sat on a mat and dogs ran to user",
]
PROMPTS = [
    "What is the capital of France?",
    "What is 12 plus 30?",
    "Name three fruits.",
    "Say hello in Spanish.",
    "Who wrote Romeo and Juliet?",
    "What colour is a ripe banana?",
    "How many days are in a week?",
    "Give one synonym of happy.",
    "What is the opposite of cold?",
    "Which planet is closest to the Sun?",
    "Write one short sentence about a dog.",
    "What is the chemical symbol for gold?",
    "Is a whale a fish? Answer briefly.",
    "Correct this: she go to school.",
    "What does CPU stand for?",
    "Translate 'thank you' into French.",
    "What is the plural of mouse?",
    "In which country is Zürich?",
    "Hi!",
    "What is the largest ocean?",
]


@contextmanager
def run_llama_server(gguf_path, *extra_flags, threads=2):
    """Serve `gguf_path` on a free loopback port, and yield `send_request(route, **payload)`."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Uses no proxy.

    def send_request(route, **payload):
        body = json.dumps(payload).encode() if payload else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", body, timeout=300) as response:
            return json.load(response)

    flags = f"--host 127.0.0.1 --port {port} -c 1024 -t {threads} -np 1 --no-warmup --jinja"
    with tempfile.TemporaryFile() as log:
        command = ["llama-server", "-m", gguf_path, *flags.split(), *extra_flags]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while True:
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read()[-2000:].decode(errors="replace"))
                try:
                    send_request("health")
                    break
                except OSError:
                    time.sleep(0.02)
            yield send_request
        finally:
            server.kill()
            server.wait()


def find_tokenization_mismatches(send_request, tokenizer, texts):
    def is_mismatch(text):
        actual_ids = send_request("tokenize", content=text)["tokens"]
        return actual_ids != tokenizer.encode(text, add_special_tokens=False)

    return list(filter(is_mismatch, texts))


def encode_hf_prompt(tokenizer, text):
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def encode_llama_cpp_prompt(send_request, tokenizer, text):
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = send_request("apply-template", messages=messages)["prompt"]
    return send_request("tokenize", content=text, add_special=True)["tokens"]


@torch.no_grad()
def describe_divergence(model, tokenizer, prompt_ids, expected_ids, actual_ids):
    """Describe the first token where `actual_ids` differs, with its logit margin in `model`."""
    for index, (expected, actual) in enumerate(zip(expected_ids, actual_ids, strict=False)):
        if expected != actual:
            logits = model(torch.tensor([prompt_ids + expected_ids[:index]])).logits[0, -1]
            return (
                f"token {index + 1} is {tokenizer.decode(actual)!r}, "
                f"not {tokenizer.decode(expected)!r}, "
                f"whose logit is {logits[expected] - logits[actual]:.3f} higher"
            )
    return f"stops after {len(actual_ids)} tokens, not {len(expected_ids)}"


def compare_elements(expected_values, actual_values):
    pairs = zip(expected_values, actual_values, strict=True)
    return [expected == actual for expected, actual in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--precision", nargs="+", choices=["bf16", "q8_0", *K_QUANTS], default=["bf16"]
    )
    parser.add_argument("--tokens", type=int, default=64, help="the maximum tokens per answer")
    parser.add_argument("--prompts", type=Path, help="a file with one prompt on each line")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    prompts = options.prompts.read_text().splitlines() if options.prompts else PROMPTS

    directory = options.directory
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    texts = TEXTS + [f"a{token} b{token}\n" for token in list(tokenizer.get_added_vocab())[:20]]
    hf_prompts = [encode_hf_prompt(tokenizer, text) for text in prompts]
    hf_settings = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": options.tokens}
    hf_answers = [
        model.generate(torch.tensor([prompt_ids]), **hf_settings)[0, len(prompt_ids) :].tolist()
        for prompt_ids in hf_prompts
    ]
    stop_ids = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    stopped_count = sum(answer[-1] in stop_ids for answer in hf_answers)
    print(f"transformers stops by itself: {stopped_count} of {len(hf_prompts)}")

    def print_comparison(title, gguf_path, *server_flags):
        settings = {"n_predict": options.tokens, "temperature": 0, "cache_prompt": False}
        with run_llama_server(gguf_path, *server_flags, threads=options.threads) as send_request:
            mismatched_texts = find_tokenization_mismatches(send_request, tokenizer, texts)
            gguf_prompts = [
                encode_llama_cpp_prompt(send_request, tokenizer, text) for text in prompts
            ]
            responses = [
                send_request("completion", prompt=prompt_ids, return_tokens=True, **settings)
                for prompt_ids in gguf_prompts
            ]
        gguf_answers = [response["tokens"] for response in responses]
        checks = {
            "texts tokenised alike": [text not in mismatched_texts for text in texts],
            "prompts alike": compare_elements(hf_prompts, gguf_prompts),
            "answers alike": compare_elements(hf_answers, gguf_answers),
            "stops by itself": [response["stop_type"] == "eos" for response in responses],
        }
        print(f"\n{title}")
        for name, results in checks.items():
            print(f"  {name}: {sum(results)} of {len(results)}")
        for text in mismatched_texts:
            print(f"  tokenised differently: {text!r}")
        for prompt_ids, expected, actual in zip(hf_prompts, hf_answers, gguf_answers, strict=True):
            if expected != actual:
                print(f"  {describe_divergence(model, tokenizer, prompt_ids, expected, actual)}")

    for precision in options.precision:
        with tempfile.TemporaryDirectory() as temporary_directory:
            gguf_path = Path(temporary_directory, "model.gguf")
            start_time = time.perf_counter()
            write_gguf(directory, gguf_path, precision)
            seconds = time.perf_counter() - start_time
            megabytes = gguf_path.stat().st_size / 1e6
            title = f"{precision}: {megabytes:.0f} MB, written and checked in {seconds:.1f} s"
            print_comparison(title, gguf_path)

            float32_path = Path(temporary_directory, "float32.gguf")
            command = ["llama-quantize", "--allow-requantize", gguf_path, float32_path, "F32"]
            subprocess.run([*command, str(options.threads)], check=True, capture_output=True)
            float32_flags = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
            print_comparison(f"{precision}, run in float32", float32_path, *float32_flags)


if __name__ == "__main__":
    main()
