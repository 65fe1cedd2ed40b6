"""Sets TensorFlow's devices up, and picks the placement that the settings ask for."""

import collections
import os
from typing import NamedTuple

import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context

from t2t import gpus
from t2t.distribute.cluster import Cluster
from t2t.distribute.layouts import Layout
from t2t.distribute.mesh import Mesh
from t2t.distribute.placement import ONE_DEVICE, Placement
from t2t.distribute.replicas import Replicas
from t2t.distribute.workers import Workers
from t2t.errors import UserError

_MOST_LOGICAL_CPUS = 256
_NEVER_MS = 2**31 - 1
_TRY_IT = "--logical_cpus=N makes N devices on the CPU"
_TOO_LATE = (
    "The devices cannot be set up ({}). Does a user directory make a tensor as it is imported?"
)


class Local(NamedTuple):
    """The devices of this process."""

    kind: str
    names: list[str]
    replicas: int  # How many of them share each batch, where there is no mesh.

    def __str__(self) -> str:
        counts = collections.Counter(self.names).items()
        return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counts)


def choose(worker_gpu: int | None, logical_cpus: int, has_mesh: bool) -> Local:
    """Call it before any TensorFlow op has run. On a mesh, NCCL needs all the GPUs."""
    if logical_cpus > _MOST_LOGICAL_CPUS:
        raise UserError(f"logical_cpus must be at most {_MOST_LOGICAL_CPUS}, not {logical_cpus}.")
    if 0 < logical_cpus < (worker_gpu or 0):
        raise UserError(f"--worker_gpu is {worker_gpu}, but --logical_cpus only {logical_cpus}.")
    [cpu] = tf.config.list_physical_devices("CPU")
    try:
        names = gpus.use(0 if logical_cpus else worker_gpu, every=has_mesh)
        if logical_cpus > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
            each = tf.config.LogicalDeviceConfiguration()
            tf.config.set_logical_device_configuration(cpu, [each] * logical_cpus)
    except RuntimeError as error:
        raise UserError(_TOO_LATE.format(error)) from None
    if names:
        return Local("GPU", names, len(names))
    count = max(logical_cpus, 1)
    return Local("CPU", ["CPU"] * count, worker_gpu if worker_gpu and worker_gpu > 1 else count)


def start(workers: Workers, layout: Layout | None, local: Local) -> Placement:
    """Call it on all workers together."""
    cluster, kind, count = workers.cluster, local.kind, len(local.names)
    # Workers that set up differently would wait for each other for ever.
    own = f"{count} {kind} and the mesh {dict(layout.sizes) if layout else None}"
    if len(setups := set(workers.gather(own))) > 1:
        hint = " Give each a GPU, or pass --worker_gpu=0." * any("GPU" in each for each in setups)
        raise UserError(f"The workers' devices differ: {'; '.join(sorted(setups))}.{hint}")
    try:
        if layout:
            return _mesh(cluster, layout, kind, count)
        return _replicas(cluster, kind, local.replicas)
    except RuntimeError as error:
        raise UserError(_TOO_LATE.format(error)) from None


def _replicas(cluster: Cluster, kind: str, wanted: int) -> Placement:
    if cluster.size == 1:
        names = [f"{kind}:{index}" for index in range(wanted)]
        if wanted < 2:
            return ONE_DEVICE
        # The default is NCCL, which has no CPU kernels.
        sums = tf.distribute.ReductionToOneDevice() if kind == "CPU" else None
        return Replicas(tf.distribute.MirroredStrategy(names, sums))
    if kind == "CPU" and wanted > 1:
        raise UserError("With no mesh_shape a worker is one CPU replica. Leave out --logical_cpus.")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster.addresses)}),
        task_type="worker",
        task_id=cluster.index,
        num_accelerators={"GPU": wanted if kind == "GPU" else 0},
        rpc_layer="grpc",
    )
    # `Workers` watches them. TensorFlow's own two watches would end the job first, after 10
    # seconds whatever the flag says, and with a traceback.
    CollectiveAllReduceExtended._enable_check_health = False
    context.context().configure_coordination_service(
        "standalone",
        "/job:worker/replica:0/task:0",
        heartbeat_timeout_in_ms=_NEVER_MS,
    )
    ways = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=ways.NCCL if kind == "GPU" else ways.AUTO
    )
    return Replicas(tf.distribute.MultiWorkerMirroredStrategy(resolver, options))


def _mesh(cluster: Cluster, layout: Layout, kind: str, available: int) -> Mesh:
    each, rest = divmod(layout.devices, cluster.size)
    if rest:
        raise UserError(
            f"mesh_shape has {layout.devices} device(s), which {cluster.size} workers cannot share."
        )
    if each > available:
        raise UserError(
            f"mesh_shape needs {each} devices in this process, which has {available} {kind}. "
            f"{_TRY_IT}, and --hparams=mesh_shape= trains with no mesh."
        )
    if cluster.size > 1:
        if each != available:
            raise UserError(
                f"mesh_shape gives each worker {each} device(s), but it has {available}."
            )
        os.environ["DTENSOR_JOBS"] = ",".join(cluster.addresses)
        os.environ["DTENSOR_CLIENT_ID"] = str(cluster.index)
    if kind == "GPU":
        os.environ.setdefault("DTENSOR_GPU_USE_NCCL_COMMUNICATION", "1")
    if cluster.size > 1 or kind == "GPU":
        # `Workers` watches them, and says which one has failed.
        dtensor.initialize_accelerator_system(kind, enable_coordination_service=False)
    return Mesh(layout, kind, cluster.size)
