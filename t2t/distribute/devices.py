"""Sets TensorFlow's devices up, and picks the placement that the settings ask for."""

import os

import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context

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


def start(workers: Workers, layout: Layout | None, worker_gpu: int, logical_cpus: int) -> Placement:
    """Call it before any TensorFlow op has run, on all workers together."""
    cluster = workers.cluster
    try:
        kind, count = _local_devices(worker_gpu, logical_cpus, all_gpus=layout is not None)
        # Workers that set up differently would wait for each other for ever.
        own = f"{count} {kind} and the mesh {dict(layout.sizes) if layout else None}"
        if len(setups := set(workers.gather(own))) > 1:
            raise UserError(f"The workers' devices differ: {'; '.join(sorted(setups))}.")
        if layout:
            return _mesh(cluster, layout, kind, count)
        wanted = count if logical_cpus and worker_gpu < 2 else worker_gpu
        return _replicas(cluster, kind, wanted, count)
    except RuntimeError as error:
        raise UserError(
            f"The devices cannot be set up ({error}). Does a user directory make a tensor while it "
            "is imported?"
        ) from None


def _local_devices(worker_gpu: int, logical_cpus: int, all_gpus: bool) -> tuple[str, int]:
    """The kind of device that this worker uses, and how many it has."""
    if logical_cpus > _MOST_LOGICAL_CPUS:
        raise UserError(f"logical_cpus must be at most {_MOST_LOGICAL_CPUS}, not {logical_cpus}.")
    [cpu], gpus = (tf.config.list_physical_devices(kind) for kind in ("CPU", "GPU"))
    used = [] if logical_cpus or not worker_gpu else gpus if all_gpus else gpus[:worker_gpu]
    if used != tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices(used, "GPU")
    if logical_cpus > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        each = tf.config.LogicalDeviceConfiguration()
        tf.config.set_logical_device_configuration(cpu, [each] * logical_cpus)
    return ("GPU", len(used)) if used else ("CPU", max(logical_cpus, 1))


def _replicas(cluster: Cluster, kind: str, wanted: int, available: int) -> Placement:
    if wanted > available:
        raise UserError(f"--worker_gpu is {wanted}, but there is {available} {kind}. {_TRY_IT}.")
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
        num_accelerators={"GPU": available if kind == "GPU" else 0},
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
    return Replicas(tf.distribute.MultiWorkerMirroredStrategy(resolver))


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
        # `Workers` watches them, and says which one has failed.
        dtensor.initialize_accelerator_system(kind, enable_coordination_service=False)
    return Mesh(layout, kind, cluster.size)
