import os
import subprocess
import sys

import pytest
import torch

from tbrnet.features.runtime.definitions import code_digest

CELL = '''
import dataclasses, enum, functools, logging, threading
import numpy as np
import torch
from torch import nn

SCALE = 2
SETTINGS = {"power": 3, "names": {"left", "right", "up"}}
TABLE = np.full(2, 4.0)
CALLS, CACHE, LOCK = [], {}, threading.Lock()

class Mode(enum.Enum):
    QUICK = 5

@dataclasses.dataclass(frozen=True)
class Config:
    depth: int = 6

@functools.cache
def cached():
    return 7

@torch.no_grad()
def helper(x, shift=8):
    return x * 9 + shift + cached()

def adding(amount):
    return lambda x: x + amount

add = adding(10)

class Block(nn.Module):
    def forward(self, x):
        return x.relu()

class Base(nn.Module):
    floor = 11

    @property
    def gain(self):
        return 12

    @staticmethod
    def bend(x):
        return x.tanh()

class Net(Base):
    """A docstring."""

    def __init__(self, width, rate=0.0):
        super().__init__()
        self.block, self.rate, self.pool = Block(), rate, nn.AvgPool1d(width)

    def forward(self, x):
        class Inner:
            step = 13

        CALLS.append(len(x))
        with LOCK:
            if len(x) not in CACHE:
                CACHE[len(x)] = x
        logging.getLogger("mine").debug(Mode.QUICK)
        return helper(add(x)) * SCALE ** SETTINGS["power"] + TABLE[0] + Config().depth

factory = functools.partial(Net, rate=0.5)
net = factory(14)
'''


def typed(text, name="__main__"):
    """Run code that has no file, as a notebook does."""
    names = {"__name__": name} if name else {}
    exec(text, names)
    return names


@pytest.mark.parametrize(
    ("old", "new"),
    [(f"{before}{n}", f"{before}99") for n, before in enumerate(
        ["SCALE = ", '"power": ', "2, ", "QUICK = ", "int = ", "return ", "shift=", "x * ",
         "adding(", "floor = ", "return ", "step = "], 2)]
    + [("relu", "sigmoid"), ("tanh", "sin"), ("AvgPool", "MaxPool"), ("=0.5", "=0.25")],
)  # fmt: skip
@pytest.mark.parametrize("name", ["__main__", None])
def test_every_edit_changes_the_hash(old, new, name):
    assert CELL.count(old) == 1
    before, after = typed(CELL, name), typed(CELL.replace(old, new), name)
    assert code_digest(before["factory"]) == code_digest(typed(CELL, name)["factory"])
    for made in ("factory", "net"):
        assert code_digest(before[made]) != code_digest(after[made])


def test_an_instance_counts_with_its_attributes_and_submodules():
    factory = typed(CELL)["factory"]
    nets = [factory(2), factory(3), factory(2, rate=0.1), factory(2), factory(2)]
    nets[3].block = torch.nn.Identity()
    nets[4].pool.register_forward_hook(lambda *_: 0)
    assert len(set(map(code_digest, nets))) == 5


def test_comments_and_running_change_nothing():
    names = typed(CELL)
    before = code_digest(names["net"])
    names["net"].eval()(torch.ones(3))
    assert names["CALLS"] and code_digest(names["net"]) == before
    edited = "# A comment\n\n" + CELL.replace("A docstring", "Other words")
    assert code_digest(typed(edited)["net"]) == before


@pytest.mark.parametrize(
    "cell",
    [
        "import my_layers\ndef factory(): return my_layers.used()",
        "def factory():\n from my_layers import used\n return used()",
    ],
)
def test_of_a_helper_module_only_what_is_used_counts(cell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hashes = []
    for used, other in ((1, 1), (1, 2), (2, 2)):
        (tmp_path / "my_layers.py").write_text(f"def used(): return {used}\nother = {other}")
        hashes.append(code_digest(typed(cell)["factory"]))
        del sys.modules["my_layers"]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_librarys_code_does_not_count(monkeypatch):
    before = code_digest(typed(CELL)["net"])
    monkeypatch.setattr(torch.nn.AvgPool1d, "forward", lambda self, x: x)
    assert code_digest(typed(CELL)["net"]) == before


def test_another_process_gets_the_same_hash():
    script = (
        CELL
        + "from tbrnet.features.runtime.definitions import code_digest\nprint(code_digest(net))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-Pc", script], env=environment, text=True)
    assert printed.strip() == code_digest(typed(CELL)["net"])
