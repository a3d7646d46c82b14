"""Makes a prompt and completion from a row, differently in each epoch. Burnish seeds `random`."""

import random


def make_example(row):
    tags = [tag.strip() for tag in row["tags"].split(",") if random.random() > 0.2]
    random.shuffle(tags)
    words = len(row["caption"].split())
    length = "<|short|>" if words < 15 else "<|medium|>" if words < 30 else "<|long|>"
    prompt = f"<|tags|>{', '.join(tags) or '<|empty|>'}{length}<|caption|>"
    return {"prompt": prompt, "completion": row["caption"]}


def from_paper(row):
    """For SciTLDR: use the title's words as the tags, and the summary as the caption."""
    return make_example({"tags": ",".join(row["title"].split()), "caption": row["target"][0]})
