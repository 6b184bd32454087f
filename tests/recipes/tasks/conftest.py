import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"line {number} of the text\n" for number in range(100)))
    return path


@pytest.fixture
def chat_file(tmp_path):
    turns = [("user", "the question"), ("assistant", "a reply"), ("user", "the text"), ("assistant", "of line 1")]
    path = tmp_path / "chat.jsonl"
    path.write_text((json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}) + "\n") * 3)
    return path


@pytest.fixture
def image_folder(tmp_path):
    """Twenty dark and twenty light pictures, of unequal sizes."""
    generator = np.random.default_rng(0)
    for name, darkest in (("dark", 0), ("light", 128)):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(20):
            pixels = generator.integers(darkest, darkest + 128, (12, 12 + number % 3, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{number}.png")
    return tmp_path / "images"
