"""sb3-contrib's recurrent policies, and the advice for other loops over single steps."""

import copy
from unittest import mock

import pytest
import torch

import fastmc
from fastmc import backends

FAMILY = "sb3-contrib recurrent policy"


def agent():
    sb3 = pytest.importorskip("sb3_contrib")
    return sb3.RecurrentPPO(
        "MlpLstmPolicy",
        "CartPole-v1",
        n_steps=48,
        batch_size=48,
        n_epochs=2,
        seed=0,
        device="cpu",
        policy_kwargs={"lstm_hidden_size": 16},
    )


def test_ppo_learns_the_same_weights_with_one_call_for_each_sequence():
    stock = agent().learn(96)
    ours, launcher = agent(), backends.launcher("cpu", "recurrent")
    assert fastmc.patch(ours.policy).swapped[""] == FAMILY
    with mock.patch.object(launcher, "backward", wraps=launcher.backward) as backward:
        ours.learn(96)
    assert backward.call_count == 2 * 2 * 2  # rollouts, epochs, and the actor and the critic
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("change", ["fractions", "hook", "method"])
def test_the_policys_own_loop_runs_when_it_would_differ(change, monkeypatch):
    stock = agent().policy
    fastmc.patch(ours := copy.deepcopy(stock))
    features, state, starts = torch.randn(6, 4), tuple(torch.randn(2, 1, 2, 16)), torch.tensor([0, 1.0, 0, 0, 0, 1])
    if change == "method":
        monkeypatch.setattr(type(stock), "_process_sequence", staticmethod(lambda features, *_: features))
    for policy in (stock, ours) if change == "hook" else ():
        policy.lstm_actor.register_forward_hook(lambda module, args, y: (y[0], (y[1][0] / 2, y[1][1])))
    starts = starts / 2 if change == "fractions" else starts
    torch.testing.assert_close(*(x._process_sequence(features, state, starts, x.lstm_actor) for x in (ours, stock)))


def test_an_edited_method_is_left_alone():
    policy = agent().policy
    original = policy._process_sequence
    edited = staticmethod(lambda features, state, starts, lstm: original(features, state, 0 * starts, lstm))
    policy.__class__ = type("Edited", (type(policy),), {"_process_sequence": edited})
    assert "does something other than reset" in fastmc.patch(policy).left[""]


@pytest.mark.parametrize(("kind", "advice"), [("LSTM", "`reset=`"), ("GRUCell", "fastmc.scan")])
def test_the_report_points_out_a_loop_over_single_steps(kind, advice):
    module, x = getattr(torch.nn, kind)(4, 4), torch.randn((20, 1, 2, 4) if kind == "LSTM" else (20, 2, 4))
    note = fastmc.patch(module, example=lambda m: [m(step) for step in x]).notes[""]
    assert "20 times for one step" in note
    assert advice in note
