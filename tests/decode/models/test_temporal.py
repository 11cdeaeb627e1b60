import numpy as np
import pytest
import torch
from scipy.fft import dct
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from tbrnet.decode.data.terms import Terms, summaries
from tbrnet.decode.models.temporal import INTERCEPT, Temporal, fit_temporal, left_out


def test_the_summaries_are_the_mean_the_deviation_and_five_cosine_terms():
    x = torch.randn(3, 12, 4)
    cosines = dct(x.numpy(), axis=1, norm="ortho")[:, 1:6]
    expected = [x.mean(1, keepdim=True), x.std(1, correction=0, keepdim=True), cosines]
    np.testing.assert_allclose(summaries(x), np.concatenate(expected, axis=1), atol=1e-5)


def test_leaving_groups_out_equals_fitting_without_them():
    x, targets, groups = torch.randn(20, 30), torch.randn(20, 3), np.arange(20) % 4
    folds = [torch.from_numpy(np.flatnonzero(groups == group)) for group in range(4)]
    ours = left_out(x @ x.T + 2 * torch.eye(20), targets, folds)
    theirs = cross_val_predict(KernelRidge(2), x, targets, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def fitted(x, labels, sampled):
    terms, blocks = Terms.fit([x[:sampled]], [x.shape[2] // 2] * 2)
    rest = zip(x[sampled:].split(16), labels[sampled:].split(16), strict=True)
    groups = np.arange(sampled) % 5
    return fit_temporal(terms, blocks, labels[:sampled], groups, list(rest)[: len(x) - sampled], 3)


@pytest.mark.parametrize("sampled", [90, 40])
def test_it_is_ridge_regression_on_all_videos_whatever_the_sample(sampled):
    labels = torch.arange(120) % 3
    x = torch.randn(120, 6, 6) + torch.randn(3, 6, 6)[labels]
    temporal, tuning = fitted(x[:90], labels[:90], sampled)
    blocks = [b * share**0.5 for b, share in zip(temporal.terms(x), tuning.mix, strict=True)]
    columns = torch.cat([*blocks, torch.full((120, 1), INTERCEPT)], dim=1).double()
    ridge = Ridge(tuning.penalty, fit_intercept=False).fit(columns[:90], np.eye(3)[labels[:90]])
    reloaded = Temporal.from_arrays(temporal.to_arrays())
    expected = tuning.sharpness * ridge.predict(columns[90:])
    np.testing.assert_allclose(reloaded(x[90:]), expected, atol=0.02)


@pytest.mark.parametrize(("term", "block"), [("mean", 0), ("spread", 4), ("change", 5)])
def test_the_mix_goes_to_the_block_that_tells_the_classes(term, block):
    labels, x = torch.arange(90) % 3, torch.randn(90, 12, 80)
    patterns = torch.randn(3, 1, 40)[labels]
    if term == "mean":
        x[..., :40] += 0.2 * patterns
    elif term == "spread":
        x[..., 40:] += 0.6 * patterns.relu() * (-1) ** torch.arange(12)[:, None]
    else:
        x[..., 40:] += 0.4 * patterns * torch.linspace(-1, 1, 12)[:, None]
    tuning = fitted(x, labels, 90)[1]
    assert tuning.mix[block] > 3 * tuning.mix[(block + 3) % 6]  # the other layer's


def test_one_segment_and_constant_features_are_no_trouble():
    labels = torch.arange(30) % 3
    x = torch.cat([labels[:, None, None] == torch.arange(3), torch.ones(30, 1, 3)], dim=2)
    assert (fitted(x, labels, 30)[0](x).argmax(dim=1) == labels).all()
    assert fitted(x * 0, labels, 30)[0](x).isfinite().all()
