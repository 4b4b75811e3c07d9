"""A two-call agent: the model names a record to look up, then answers from it. Run this file to print its tasks."""

import json
import random
import re

NAMES = ["Alice", "Bob", "Carol", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo", "Mia"]
FIELDS = ["age", "room", "score"]
RECORDS = {name: {field: random.Random(name + field).randint(10, 99) for field in FIELDS} for name in NAMES}


async def run_agent(prompt, client):
    messages = [{"role": "user", "content": f"{prompt} First say whose record you need."}]
    reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message
    name = next((word for word in re.findall(r"\w+", reply.content or "") if word in RECORDS), None)
    record = " ".join(f"{name}'s {field} is {value}." for field, value in RECORDS.get(name, {}).items())
    messages += [reply, {"role": "user", "content": f"{record or 'No such record.'}\n{prompt}"}]
    reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message
    return " ".join(re.findall(r"\d+", reply.content or ""))


if __name__ == "__main__":
    for index, name in enumerate(NAMES):
        for caller, field in ((caller, field) for caller in NAMES for field in FIELDS if caller != name):
            task = {"prompt": f"I am {caller}. What is {name}'s {field}?", "gold": RECORDS[name][field]}
            print(json.dumps(task | {"split": "test" if index < 2 else "train"}))
