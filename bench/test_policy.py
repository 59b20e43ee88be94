"""sb3-contrib's RecurrentPPO on CartPole, with its default settings, before and after `fastmc.patch`."""

from functools import partial
from typing import Any

import pytest

import fastmc
from bench.conftest import Compare
from fastmc.benchmarks.measure import OURS


@pytest.mark.usefixtures("cpu_float32")
def test_recurrent_ppo(compare: Compare) -> None:
    sb3 = pytest.importorskip("sb3_contrib")
    agents: dict[str, Any] = {
        key: sb3.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu") for key in (OURS, "torch")
    }
    fastmc.patch(agents[OURS].policy)
    calls = {key: partial(agent.learn, agent.n_steps, reset_num_timesteps=False) for key, agent in agents.items()}
    compare("policy", "sb3-contrib's `RecurrentPPO` on CartPole: a rollout and its updates", calls, rounds=3)
