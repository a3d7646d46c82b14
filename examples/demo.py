"""Fine-tune SmolLM2-135M to convert restaurant bookings to JSON, and compare its answers."""

import json
import random

import transformers

import burnish

MODEL = "HuggingFaceTB/SmolLM2-135M"
NAMES = ["Okafor", "Lindqvist", "Patel", "Moreau", "Tanaka", "Silva", "Novak", "Haddad", "Kim"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
GUEST_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "eight": 8}
REQUEST_TEMPLATES = [
    "A table for {count} on {day} at {hour} pm, under {name}.",
    "This is {name}. Could you seat {count} of us at {hour} pm on {day}?",
    "{day}, {hour} pm, {count} people. The name is {name}.",
    "Please book {name} in for {day} at {hour} pm. We will be {count}.",
]
TEST_REQUESTS = [
    "Hi, it's Rossi. Any room for seven on Friday at 9 pm?",
    "We need a table on Sunday for three, around 5 pm. Put it under Nguyen.",
]


def format_prompt(request):
    return f"Request: {request}\nBooking:"


def generate_booking(rng):
    name, day, count = rng.choice(NAMES), rng.choice(DAYS), rng.choice([*GUEST_COUNTS])
    hour = rng.randint(5, 10)
    request = rng.choice(REQUEST_TEMPLATES).format(name=name, day=day, count=count, hour=hour)
    answer = {"name": name, "guests": GUEST_COUNTS[count], "day": day, "time": f"{hour} pm"}
    return format_prompt(request), " " + json.dumps(answer)


def generate_answers(model, tokenizer):
    for request in TEST_REQUESTS:
        prompt = tokenizer(format_prompt(request), return_tensors="pt")
        token_ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        prompt_length = prompt["input_ids"].shape[1]
        yield tokenizer.decode(token_ids[prompt_length:], skip_special_tokens=True)


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
rng = random.Random(0)
bookings = dict(generate_booking(rng) for _ in range(240))
rows = [{"prompt": prompt, "completion": answer} for prompt, answer in bookings.items()]

base_model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
base_answers = [*generate_answers(base_model, transformers.AutoTokenizer.from_pretrained(MODEL))]
run = burnish.train(model=MODEL, data=rows, batch=8, lr=1e-3)
tuned_answers = generate_answers(*run.load(dtype="float32"))

for request, base_answer, tuned_answer in zip(
    TEST_REQUESTS, base_answers, tuned_answers, strict=True
):
    print(f"\n{request}")
    print(f"  before: {' '.join(base_answer.split())}")
    print(f"  after:  {tuned_answer.strip()}")
