"""`python -m tests.on_two_devices ENGINE`: training on two devices must equal training on one.

The devices are logical CPUs or processes; in `require` mode they share the GPU.
"""

import json
import multiprocessing.connection
import os
import socket
import sys
import tempfile

import keras
import numpy as np

import kerasops
from kerasops.backends import backend
from tests import harness, models
from tests.test_fused_head import PADDED, TOKENS, language_model, stock_loss
from tests.test_linear_cross_entropy import oracle, problem

SAMPLES = 8
# The first shard ignores three rows and the second none.
UNEVEN = np.array([-1, -1, 0, -1, 1, 2, 3, 0])
# Rows of the language model's batch, such that both shards ignore as many tokens.
EVEN = np.r_[0:4, 0:4]


def fitted(model, x, y):
    """The losses and weights of two steps."""
    if "TF_CONFIG" not in os.environ:
        history = model.fit(x, y, len(x), epochs=2, shuffle=False, verbose=0).history
        return [history["loss"], *model.get_weights()]
    # Keras's `fit` cannot read a batch from several workers, whatever the loss.
    tf, strategy = harness.tf, harness.tf.distribute.get_strategy()
    (batch,) = strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices((x, y)).batch(SAMPLES)
    )
    model.optimizer.build(model.trainable_variables)
    step = tf.function(lambda: strategy.run(model.train_step, [batch]), autograph=False)
    for _ in range(2):
        step()
    return [model.get_metrics_result()["loss"], *model.get_weights()]


def every_loss(rows=slice(None)):
    labels = tuple(y[rows] for _, y in models.tasks(SAMPLES))
    with harness.expect_launches():
        return fitted(models.with_every_loss(), models.clips(SAMPLES)[rows], labels)


def uneven(loss, rows):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(models.CLASSES)])
    model.compile(keras.optimizers.SGD(0.5), loss)
    return fitted(model, models.clips(SAMPLES)[rows, 0, 0, 0], UNEVEN[rows])


def language(rows, fused=True):
    model = trainer = language_model(tied=True)
    if fused:
        trainer = kerasops.models.FusedHead.from_model(model, chunk_size=8)
    loss = (kerasops.losses.SoftmaxCrossEntropy if fused else stock_loss)(ignore_class=-100)
    trainer.compile(keras.optimizers.SGD(0.5), loss, metrics=["perplexity"] if fused else None)
    with harness.expect_launches(fused and harness.ON_KERNELS):
        losses = fitted(trainer, TOKENS[rows], PADDED[rows])[0]
    scores = [float(trainer.get_metrics_result()["perplexity"])] if fused else []
    return [losses, *model.get_weights()], scores


def on_one_device():
    return every_loss(), language(EVEN)


def agree(found, expected):
    for pair in zip(found, expected, strict=True):
        # A GPU multiplies in tf32.
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=2e-3 if harness.ON_KERNELS else 1e-5)


def compare(alone, rows=slice(None)):
    agree(every_loss(rows), alone[0])
    for pair in zip(language(EVEN[rows]), alone[1], strict=True):
        agree(*pair)
    agree(language(rows)[0], language(rows, fused=False)[0])
    stock = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
    agree(uneven(kerasops.losses.SoftmaxCrossEntropy(ignore_class=-1), rows), uneven(stock, rows))


def mirrored():
    tf, kind = harness.tf, "GPU" if harness.ON_KERNELS else "CPU"
    half = tf.config.LogicalDeviceConfiguration(1024 if harness.ON_KERNELS else None)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], [half] * 2)
    alone = on_one_device()
    devices = [f"{kind}:0", f"{kind}:1"]
    with tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()).scope():
        compare(alone)


def worker(rank, ports):
    tf = harness.tf
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": rank}}
    )
    ring = tf.distribute.experimental.CommunicationImplementation.RING
    strategy = tf.distribute.MultiWorkerMirroredStrategy(
        communication_options=tf.distribute.experimental.CommunicationOptions(implementation=ring)
    )
    alone = on_one_device()
    with strategy.scope():
        compare(alone)


def free_ports():
    with (
        socket.create_server(("localhost", 0)) as one,
        socket.create_server(("localhost", 0)) as two,
    ):
        return [free.getsockname()[1] for free in (one, two)]


def multi_worker():
    in_two_processes(worker, free_ports())


def replica(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed, alone = harness.torch.distributed, on_one_device()
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    rows = slice(rank * SAMPLES // 2, (rank + 1) * SAMPLES // 2)
    compare(alone, rows)
    if not harness.ON_KERNELS:  # Gloo cannot gather a GPU's tensors.
        model_parallel(alone, (1, 2), slice(None))
        model_parallel(alone, (2, 1), rows)
    distributed.destroy_process_group()


def model_parallel(alone, shape, rows):
    mesh = keras.distribution.DeviceMesh(
        shape, ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    engine = keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    with engine.scope():
        agree(every_loss(rows), alone[0])
        agree(language(EVEN[rows])[0], alone[1][0])


def ddp():
    with tempfile.TemporaryDirectory() as folder:
        in_two_processes(replica, folder)


def in_two_processes(function, shared):
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=function, args=(rank, shared)) for rank in range(2)]
    for process in processes:
        process.start()
    try:
        multiprocessing.connection.wait([process.sentinel for process in processes], 240)
        for process in processes:
            process.join(20)  # If one failed, the other would wait for it forever.
        assert [process.exitcode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def over_the_batch(mesh):
    """Shardings for weights and for batches."""
    return [harness.jax.NamedSharding(mesh, harness.jax.P(*axes)) for axes in ([], ["batch"])]


def assert_nothing_is_gathered(mesh):
    jax, model = harness.jax, models.with_every_loss()

    def loss(weights, x, labels):
        outputs, _ = model.stateless_call(weights, [], x)
        fused = kerasops.ops.linear_cross_entropy(
            labels[0], outputs[0], weights[-4], ignore_class=-1
        )
        pairs = zip(model.loss, labels, outputs, strict=True)
        return fused + sum(each(*pair) for each, *pair in pairs)

    whole, split = over_the_batch(mesh)
    step = jax.jit(jax.value_and_grad(loss), in_shardings=(whole, split, split))
    arrays = model.get_weights(), models.clips(SAMPLES), [y for _, y in models.tasks(SAMPLES)]
    program = step.lower(*jax.eval_shape(lambda *x: x, *arrays)).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program
    for kernel in ("cross_entropy", "head_rows"):
        assert (f"kerasops_{kernel}" in program) == harness.ON_KERNELS


def sharded():
    jax = harness.jax
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["batch"])
    assert_nothing_is_gathered(mesh)
    split_scores(mesh)
    split_head(mesh)
    alone = on_one_device()
    keras.distribution.set_distribution(keras.distribution.DataParallel(devices=jax.devices()))
    compare(alone)


def shard(rank, address):
    """Two processes on one GPU cannot sum across devices, so the step that runs has no sum."""
    jax = harness.jax
    jax.distributed.initialize(address, 2, rank, [0], coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["batch"])
    network = models.network()
    weights = network.get_weights()

    @jax.jit
    def step(x, labels):
        def losses(x):
            maps, _ = network.stateless_call(weights, [], x)
            scores, kernel = maps.sum((1, 2)), np.eye(models.CLASSES, dtype="float32") + 0.5
            fused = kerasops.ops.linear_cross_entropy(labels, scores, kernel, reduction=None)
            return fused + kerasops.ops.softmax_cross_entropy(labels, scores)

        return losses(x), jax.grad(lambda x: losses(x).sum())(x)

    own = [np.split(x, 2)[rank] for x in (models.clips(SAMPLES), models.tasks(SAMPLES)[0][1])]
    placed = [jax.make_array_from_process_local_data(over_the_batch(mesh)[1], x) for x in own]
    with harness.expect_launches():
        found = [np.asarray(result.addressable_data(0)) for result in step(*placed)]
    agree(found, step(*own))
    assert_nothing_is_gathered(mesh)


def sharded_processes():
    in_two_processes(shard, f"localhost:{free_ports()[0]}")


def split_scores(automatic):
    """Every loss, with the batch or the classes split, on both kinds of mesh."""
    jax, scores = harness.jax, models.clips(SAMPLES).reshape(SAMPLES, -1)[:, : models.CLASSES]

    @jax.jit
    @jax.value_and_grad
    def step(x):
        return sum(loss(labels, x) for loss, labels in models.tasks(SAMPLES)[:-1])

    explicit = jax.make_mesh((2,), ["batch"], (jax.sharding.AxisType.Explicit,))
    for mesh, axes in [
        (automatic, [None, "batch"]),
        (explicit, ["batch"]),
        (explicit, [None, "batch"]),
    ]:
        agree(step(jax.device_put(scores, jax.NamedSharding(mesh, jax.P(*axes)))), step(scores))


def split_head(automatic):
    """The fused head, with the batch or the classes split."""
    jax, arrays = harness.jax, problem((4, 9), classes=14, ignored=0.4)
    options = {"ignore_class": -100, "reduction": "sum"}
    value, gradients = oracle(1, **arrays, **options)

    def loss(kernel, hidden, bias, labels):
        return kerasops.ops.linear_cross_entropy(
            labels, hidden, kernel, bias, chunk_size=8, **options
        )

    def program(function, mesh, specs):
        placed = [
            jax.device_put(arrays[name], jax.NamedSharding(mesh, spec))
            for name, spec in zip(["kernel", "hidden", "bias", "labels"], specs, strict=True)
        ]
        step = jax.jit(jax.value_and_grad(function, (0, 1))).lower(*placed).compile()
        agree(jax.tree.leaves(step(*placed)), [value, gradients["kernel"], gradients["hidden"]])
        return step.as_text()

    whole, split = jax.P(), jax.P("batch")
    program(loss, automatic, (jax.P(None, "batch"), whole, split, whole))
    by_batch = (whole, split, whole, split)
    by_hand = jax.shard_map(
        lambda *x: jax.lax.psum(loss(*x), "batch"),
        mesh=automatic,
        in_specs=by_batch,
        out_specs=whole,
    )
    for function in (loss, by_hand):
        assert "all-gather" not in program(function, automatic, by_batch)
    explicit = jax.make_mesh((2,), ["batch"], (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(explicit):
        program(loss, explicit, by_batch)


def sharded_kernels():
    """The partitioning rule at work, on the kernel that runs on CPUs."""
    from tests import test_bindings

    jax = harness.jax
    jax.config.update("jax_num_cpu_devices", 4)
    test_bindings.load_host_kernel()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ["a", "b"])
    x = np.arange(8 * 6 * 4, dtype="float32").reshape(8, 6, 4)
    slope = jax.grad(jax.checkpoint(lambda x: (test_bindings.sum_of_triples(x) ** 2).sum()))
    slopes = np.broadcast_to(18 * x.sum(1, keepdims=True), x.shape)

    step = jax.jit(lambda x: (test_bindings.launch(["total"], x=x)["total"], slope(x)))
    for axes in [(("a", "b"),), ("a", None, "b"), ("a", "b")]:
        placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axes)))
        with harness.expect_launches(True):
            np.testing.assert_equal(jax.device_get(step(placed)), (3 * x.sum(), slopes))
        rows_are_split = axes == ("a", "b")
        assert ("all-gather" in step.lower(placed).compile().as_text()) == rows_are_split
    explicit = jax.make_mesh((4,), ["a"], (jax.sharding.AxisType.Explicit,))
    typed = jax.device_put(x, jax.NamedSharding(explicit, jax.P("a")))

    def squares(x):
        return backend.enclose(lambda given: test_bindings.sum_of_triples(**given), {"x": x}) ** 2

    with jax.set_mesh(explicit):
        step = jax.jit(jax.grad(lambda x: squares(x).sum()))
        np.testing.assert_array_equal(step(typed), slopes)
        assert "all-gather" not in step.lower(typed).compile().as_text()

    by_hand = jax.shard_map(slope, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    np.testing.assert_array_equal(by_hand(x), slopes)
    np.testing.assert_array_equal(jax.vmap(slope)(placed[None])[0], slopes)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("agreed")
