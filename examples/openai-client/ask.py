"""Asks a model one question. The client finds OPENAI_BASE_URL and OPENAI_API_KEY, which every op gets."""

import sys

from openai import OpenAI

reply = OpenAI().chat.completions.create(
    model="smol", messages=[{"role": "user", "content": sys.argv[1]}], max_tokens=12, temperature=0
)
print("answer:", " ".join((reply.choices[0].message.content or "").split()))
