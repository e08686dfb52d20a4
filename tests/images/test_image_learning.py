"""Training, playing, evaluating and exporting on images, and the refusals of what cannot use them."""

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl_offline as jo
from jaxrl_offline.data.observations.parts import take
from jaxrl_offline.networks.convolution import fast_convolutions
from tests.commands import command, json_of
from tests.images.dot import Dot, Seeker, cells_and_sides, dot, dot_log, seeker_q
from tests.logs import TINY, assert_close, assert_identical, one_step_log, random_log

KEY = jax.random.key(0)
LEARNER = jo.DiscreteBCQ(hidden=(32,), gamma=0.9, batch_size=32, learning_rate=1e-3, target_rate=0.05)
FQE = {"hidden": (32,), "batch_size": 64, "target_rate": 0.1, "encoder": jo.CNN(((8, 3, 2),), 32)}
NEURAL = [name for name, learner in TINY.items() if isinstance(learner, jo.NeuralLearner)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on pictures that do not show the paying end, so that it must use the numbers beside them too."""
    log, out = dot_log("dictionary", 2000, noise=2), tmp_path_factory.mktemp("dot") / "run"
    jo.train(LEARNER, log, steps=800, env=dot("dictionary"), out=out, progress=False)
    return jo.restore(out), log


def test_discrete_bcq_beats_its_log_in_the_simulator(trained):
    run, log = trained
    (played,) = jo.rollout(run, episodes=50).trials
    assert jo.inspect(log)["mean_return"] < 0.6
    assert played.mean_return == 1
    assert played.critic_estimate == pytest.approx(played.mean_discounted_return, abs=0.05)


def test_the_environments_own_observation_gets_one_action_on_every_road(trained, tmp_path):
    run, log = trained
    env, policy = Dot("dictionary"), run.policy()
    schema = jo.export(run, tmp_path / "policy.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    assert schema["arguments"][0]["keys"]["camera"] == {"shape": ["batch", 8, 10, 3], "dtype": "uint8"}
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        assert policy.act(observation, KEY) == jo.predict(run, observation)["action"][0].as_py() == env.side
    rows = take(log.observations, slice(9))
    wanted = rows["task_side"][:, 0] > 0
    for actions in (policy.act(rows, KEY), jo.predict(run, rows)["action"], exported.call(rows, np.uint32([0, 0]))):
        np.testing.assert_array_equal(actions, wanted)


def test_a_policy_refuses_frames_that_it_would_misread(trained):
    policy, (observation, _) = trained[0].policy(), Dot("dictionary").reset(seed=0)
    frame = observation["camera"]
    for wrong, message in (
        (observation | {"camera": frame / 255}, "the type float64"),
        (observation | {"camera": frame.astype(int) + 256}, "to 511"),
        (observation | {"camera": frame.transpose(2, 0, 1)}, r"the shape \(3, 8, 10\)"),
        (frame, "is an array"),
        ({"camera": frame}, 'has the keys "camera"'),
    ):
        with pytest.raises(jo.InputError, match=message):
            policy.act(wrong, KEY)


@pytest.mark.slow
def test_a_warm_start_goes_on_from_the_same_policy_and_knows_its_episodes(trained):
    run, log = trained
    warm = jo.train(init=run, data=dot_log("dictionary", seed=1), steps=0, progress=False)
    assert_identical(warm.policy(), run.policy())
    for data, seen in ((log.split(0.2)[0], True), (dot_log("dictionary", seed=2), False)):
        assert jo.evaluate(warm, data, estimators="wis", progress=False).same_data_as_training is seen


@pytest.mark.slow
def test_fqe_gives_the_exact_values():
    log, exact = dot_log(steps=6000), seeker_q(0.9)
    q = jo.fit_q(Seeker(), log, gamma=0.9, fqe=FQE, steps=2000, progress=False)
    cells, sides = cells_and_sides(log.observations)
    wanted = exact[np.where(sides, cells, 4 - cells), (log.actions == sides).astype(int)]
    assert q.warning is None
    assert np.abs(q(log.observations, log.actions) - wanted).mean() < 0.02
    assert q.value == pytest.approx((exact @ [0.2, 0.8]).mean(), abs=0.02)


@pytest.mark.slow
def test_without_propensities_only_fqe_gives_a_value():
    log = dot_log(steps=6000).replace(propensities=None)
    (trial,) = jo.evaluate(Seeker(), log, gamma=0.9, fqe=FQE, steps=2000, progress=False).trials
    assert trial.estimates.pop("fqe").value == pytest.approx((seeker_q(0.9) @ [0.2, 0.8]).mean(), abs=0.02)
    assert all(estimate.refused for estimate in trial.estimates.values())
    assert "cannot be estimated from images" in trial.estimates["wis"].refused


@pytest.mark.parametrize("noise", [0, 40])
def test_estimators_that_need_no_features_are_right_and_the_others_say_so(noise):
    def seeker(frame):
        return [0.2, 0.8] if frame[0, 9, 1] == 255 else [0.8, 0.2]

    log, exact = dot_log(steps=4000, noise=noise), (seeker_q(0.9) @ [0.2, 0.8]).mean()
    (trial,) = jo.evaluate(seeker, log, gamma=0.9, estimators="wis,wdr,model", progress=False).trials
    assert trial.estimates["wis"].value == pytest.approx(exact, abs=0.06)
    if noise:
        assert "cannot describe images" in trial.estimates["wdr"].refused
    else:  # Frames that repeat are states like any others.
        assert trial.estimates["model"].value == pytest.approx(exact, abs=0.02)


def continuous_log():
    rng = np.random.default_rng(0)
    seen = {"top": rng.integers(256, size=(40, 2, 5, 5), dtype=np.uint8), "x": rng.normal(size=(40, 2))}
    seen["wrist"] = rng.integers(256, size=(40, 4, 4), dtype=np.uint8)
    return one_step_log(seen, rng.uniform(-1, 1, (40, 2)), rng.normal(size=40))


@pytest.mark.slow
@pytest.mark.parametrize("name", NEURAL)
def test_every_neural_learner_puts_a_cnn_before_an_image(name):
    learner = TINY[name]
    actions = np.linspace(-1, 1, 20) if "continuous" in learner.action_kinds else np.arange(20) % 2
    log = one_step_log(dot_log(steps=20).observations, actions, np.arange(20))

    def acted(log):
        state, _ = learner.step(KEY, learner.init(KEY, log), log)
        return state, learner.policy(state).act(take(log.observations, slice(3)), KEY)

    state, actions = jax.eval_shape(acted, log)
    assert actions.shape == log.actions[:3].shape
    names = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)}
    assert any("['image_0']['Conv_0']" in each for each in names)


@pytest.mark.parametrize(
    ("kernel", "strides", "padding"),
    [((8, 8), 4, "SAME"), ((3, 5), (2, 3), "VALID"), ((2, 3), (3, 1), [(1, 0), (2, 2)])],
)
def test_a_convolution_by_patches_is_the_convolution(kernel, strides, padding):
    layer, maps = nn.Conv(4, kernel, strides, padding), np.random.default_rng(0).normal(size=(2, 14, 13, 3))
    params = jax.jit(layer.init)(KEY, maps)

    def by_patches(params, maps):
        with fast_convolutions():
            return layer.apply(params, maps)

    assert "convolution(" not in jax.jit(by_patches).lower(params, maps).as_text() or jax.default_backend() != "cpu"
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(by_patches)(params, maps), jax.jit(layer.apply)(params, maps))


class Brightness(nn.Module):
    def __call__(self, image):
        return image.mean(axis=(0, 1))


class BatchedBrightness(nn.Module):
    def __call__(self, images):
        return jnp.einsum("nhwc->nc", images) / (images.shape[1] * images.shape[2])


@pytest.mark.parametrize("encoder", [Brightness(), BatchedBrightness()])
def test_a_users_encoder_gets_each_image_with_its_channels_last(encoder):
    log = continuous_log()
    network = jo.BC(encoder=encoder, hidden=()).make_network(KEY, log, 1)
    top, wrist, x = log.observations.values()
    joined = np.c_[(x - x.mean(0)) / x.std(0), top.mean(axis=(2, 3)) / 255, wrist.mean(axis=(1, 2)) / 255]
    layer = network.params["layer_0"]
    assert_close(network(log.scaling.standardize(log.observations)), joined @ layer["kernel"] + layer["bias"])


@pytest.mark.slow
def test_the_command_line_trains_with_the_cnn_and_plays_small_grey_frames(tmp_path):
    board = dot_log("grey")
    frames = board.observations.reshape(-1, 8, 10).astype(np.uint8)
    data, out = tmp_path / "log.npz", tmp_path / "run"
    np.savez(data, observations=frames, actions=board.actions, rewards=board.rewards, terminals=board.terminated)
    settings = "learner={encoder: cnn, hidden: [], batch_size: 4}"
    json_of("train", "--learner", "bc", "--set", settings, "--data", data, "--steps", 2, "--out", out)
    run = jo.restore(out)
    assert run.learner.encoder == jo.CNN()
    assert json_of("rollout", out, "--env", dot("grey"), "--episodes", 2)["trials"][0]["status"] == "ok"
    scaling = run.policy().scaling  # The environment gives such frames as rows.
    assert_identical(scaling.standardize(board.observations), scaling.standardize(frames))
    assert "a table cannot hold" in command("predict", out, "--data", data, "--out", tmp_path / "a.csv").stderr


class Lamp:
    """A pure JAX environment of one step, which pays for naming the lit half of its picture."""

    def observation_space(self, params):
        return spaces.Dict(camera=spaces.Box(0, 255, (4, 4, 1), np.uint8), noon=spaces.Discrete(2))

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset(self, key, params):
        side = jax.random.randint(key, (), 0, 2)
        return {"camera": jnp.zeros((2, 8), jnp.uint8).at[side].set(255).reshape(4, 4, 1), "noon": 1}, side

    def step(self, key, side, action, params):
        return *self.reset(key, params), action == side, True, False, {}


def test_a_jax_environment_hands_its_images_to_the_policy():
    class Looker(jo.Policy):
        def act(self, observation, key):
            return (observation["camera"][3, 0, 0] == 255).astype(int)

    assert jo.rollout(Looker(), Lamp(), horizon=1).trials[0].mean_return == 1
    assert jo.collect(Lamp(), Looker(), steps=8, progress=False).rewards.all()


class Plain(jo.Learner):
    action_kinds = ("discrete",)

    def init(self, key, buffer, inputs): ...
    def step(self, key, state, buffer, inputs): ...
    def policy(self, state): ...


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, log: jo.train(jo.SPIBB(), log), 'images, which "spibb" cannot use. Use a neural learner'),
        (lambda run, log: jo.train(jo.Causal(), log), "images, which a latent POMDP cannot use"),
        (lambda run, log: jo.train(Plain(), log), "set takes_images = True"),
        (lambda run, log: jo.confounding(log.replace(offline=np.arange(log.episodes) < 9)), "latent POMDP"),
        (lambda run, log: jo.improve(log), "images, which improve cannot use"),
        (lambda run, log: jo.train_online(jo.DQN(), dot()), "online agents cannot learn from images"),
        (lambda run, log: jo.train(jo.BC(encoder="cnn"), random_log()), "4 features and no images"),
        (lambda run, log: jo.train(jo.BC(encoder=nn.Dense(3)), log), r"Dense must turn an image of shape \(8, 10, 3\)"),
        (lambda run, log: jo.predict(run, "rows.csv"), "a table cannot hold"),
        (lambda run, log: dot_log(out="log.csv"), "a table cannot hold images"),
        (lambda run, log: jo.rollout(run, dot("first")), r"shape \(3, 8, 10\), but the run has"),
        (lambda run, log: jo.rollout(run, "CartPole-v1"), r"numbers of shape \(4,\), but the run has"),
        (lambda run, log: jo.evaluate(run, random_log()), "has no images, but the run has"),
        (lambda run, log: jo.train(init=run, data=dot_log()), "Check that they belong together"),
    ],
)
def test_what_cannot_use_these_images_says_so(trained, call, message):
    with pytest.raises(jo.InputError, match=message):
        call(*trained)


class Reach(gym.Env):
    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        goal=spaces.Box(-1, 1, (11,)), arm=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2, 2))])
    )

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


gym.register("tests/Reach-v0", Reach, max_episode_steps=5)


def test_a_policy_of_vectors_takes_its_environments_dictionary(tmp_path):
    seen, out = [], tmp_path / "log.h5"
    log = jo.collect("tests/Reach-v0", lambda each: seen.append(each) or 0, noise=1, steps=9, out=out, progress=False)
    named, numbered = (
        TINY["bc"].policy(TINY["bc"].init(KEY, data)) for data in (log, jo.load_dataset(out))
    )  # The file does not keep the keys.
    for policy in (named, numbered):
        wanted = policy.act(log.observations, KEY)
        assert_close(policy.act(seen[4], KEY), wanted[4])
        assert_close(jo.predict(policy, seen[4])["action"].to_numpy(), wanted[4])
    batch = jax.tree.map(lambda *steps: np.stack(steps), *seen)
    assert_close(jax.jit(named.act)(batch, KEY), named.act(log.observations, KEY))
    with pytest.raises(jo.InputError, match=r'"goal" \(10,\) for 11'):
        named.act(seen[0] | {"goal": np.zeros(10)}, KEY)
