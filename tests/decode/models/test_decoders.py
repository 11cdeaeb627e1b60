import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from tbrnet import DecoderTraining
from tbrnet.decode.data.table import Table
from tbrnet.decode.models import probe
from tbrnet.decode.models.catalog import build
from tbrnet.decode.models.lstm import Attention, Decoder


@pytest.mark.parametrize("bounded", [True, False])
def test_attention_is_equations_19_to_21(bounded):
    attention, states = Attention(2, bounded), [[1.0, 0.0], [0.0, 2.0], [-1.0, 1.0]]
    attention.score.load_state_dict(
        {"weight": torch.tensor([[1.0, -1.0]]), "bias": torch.tensor([0.5])}
    )
    powers = [math.exp(math.tanh(x) if bounded else x) for x in (1.5, -1.5, -1.5)]
    beta = [power / sum(powers) for power in powers]
    pooled, weights = attention(torch.tensor([states]))
    assert weights[0].tolist() == pytest.approx(beta)
    assert pooled[0].tolist() == pytest.approx([beta[0] - beta[2], 2 * beta[1] + beta[2]])


def lstm(layer, inputs, suffix=""):
    """The textbook's equations, step by step."""
    own = {
        name: getattr(layer, f"{name}_l0{suffix}").detach().numpy()
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    }
    h = c = np.zeros(layer.hidden_size)
    for x in inputs:
        i, f, g, o = np.split(
            own["weight_ih"] @ x + own["weight_hh"] @ h + own["bias_ih"] + own["bias_hh"], 4
        )
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        yield h


def test_the_shortcut_lstm_reads_each_input_plus_the_attended_state():
    decoder, x = (
        Decoder("bilstm-attention-shortcut", 6, 4, 3, 0.5).eval(),
        np.random.default_rng(0).normal(size=(5, 6)),
    )
    h = np.hstack(
        [list(lstm(decoder.context, x)), list(lstm(decoder.context, x[::-1], "_reverse"))[::-1]]
    )
    own = {name: value.numpy() for name, value in decoder.state_dict().items()}
    powers = np.exp(np.tanh(h @ own["attention.score.weight"][0] + own["attention.score.bias"]))
    *_, last = lstm(decoder.summary, x + powers / powers.sum() @ h)
    expected = own["classify.weight"] @ last + own["classify.bias"]
    np.testing.assert_allclose(
        decoder(torch.tensor(x[None]).float())[0].detach(), expected, atol=1e-6
    )


@pytest.mark.parametrize(("preset", "shape"), [("paper", (2, 5, 6)), ("default", (2, 3))])
def test_the_paper_drops_the_bilstms_outputs(preset, shape):
    decoder, shapes = build(DecoderTraining(preset=preset, hidden=3, dropout=0.5), 6, 4), []
    decoder.dropout.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    decoder(torch.zeros(2, 5, 6))
    assert shapes[0] == shape


def test_the_paper_presets_bilstm_has_403_million_weights():
    with torch.device("meta"):
        decoder = build(DecoderTraining(preset="paper").resolved(9000, 8192, False), 8192, 101)
    assert round(sum(x.numel() for x in decoder.context.parameters()) / 1e6) == 403


@pytest.mark.parametrize("spills", [False, True])
def test_the_probe_equals_scikit_learns(monkeypatch, spills):
    monkeypatch.setattr("tbrnet.decode.data.table.BLOCK_VALUES", 900)
    monkeypatch.setattr("tbrnet.decode.data.table.HELD_VALUES", 1500 if spills else 10**9)
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    x = (
        0.3 * random.normal(size=(4, 30))[labels] + random.normal(size=(200, 30))
    ) * random.uniform(1, 4, 30) + 7
    table = Table(torch.tensor(x).float().split(17), torch.tensor(labels))
    ours = probe.fit([table], 4, [30], penalty=10)(torch.tensor(x).float()).softmax(dim=1)
    assert any(isinstance(block, torch.Size) for block in table.blocks) == spills
    table.close()
    standard = StandardScaler().fit_transform(x)
    theirs = LogisticRegression(alpha=10, tol=1e-8).fit(standard, labels).predict_proba(standard)
    np.testing.assert_allclose(ours, theirs, atol=5e-3)
