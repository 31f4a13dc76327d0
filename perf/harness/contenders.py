"""Who takes part in the training benchmark, and how each is started."""

from dataclasses import dataclass, field, replace

TF_215 = "horovod_python"  # Those that run on it are compared only with each other.
SERIAL = ("two_cores", "onednn_on", "onednn_off", "compiled", "jax")  # Ways to use both cores.


@dataclass(frozen=True)
class Contender:
    name: str
    script: str = "trainer.py"
    ranks: int = 2
    cores_per_rank: int = 1
    shares: int = 2  # The script feeds each rank one of this many parts of the global batch.
    mpi: bool = True
    communicates: bool = True
    matex: bool = False
    python: str = ""  # The option that names it, if it is not the driver's own.
    stop_when_idle: bool = True
    crowded: bool = False  # Its ranks may share cores, so only their CPU time means anything.
    environment: dict[str, str] = field(default_factory=dict)


def _horovod(name: str, cycle_ms: float, fusion_mib: int, groups: int) -> Contender:
    environment = {
        "HOROVOD_CYCLE_TIME": str(cycle_ms),
        "HOROVOD_FUSION_THRESHOLD": str(fusion_mib << 20),
        "PERF_HOROVOD_GROUPS": str(groups),
    }
    return Contender(name, "with_horovod.py", python=TF_215, environment=environment)


ONE_CORE = Contender("one_core", ranks=1, shares=1, mpi=False, communicates=False)
_PLAIN = replace(ONE_CORE, name="two_cores", cores_per_rank=2)
_JAX = {"KERAS_BACKEND": "jax"}
MATEX = Contender("matex", shares=1, matex=True)
PROBE = Contender("probe", "link_probe.py")
_CEILING = Contender("ceiling", mpi=False, communicates=False)

CONTENDERS = {
    contender.name: contender
    for contender in (
        ONE_CORE,
        _PLAIN,
        replace(_PLAIN, name="onednn_on", environment={"TF_ENABLE_ONEDNN_OPTS": "1"}),
        replace(_PLAIN, name="onednn_off", environment={"TF_ENABLE_ONEDNN_OPTS": "0"}),
        replace(_PLAIN, name="compiled", environment={"PERF_XLA": "1"}),
        replace(_PLAIN, name="jax", script="with_jax.py", python="jax_python", environment=_JAX),
        replace(ONE_CORE, name="compiled_one_core", environment={"PERF_XLA": "1"}),
        _CEILING,
        MATEX,
        replace(MATEX, name="matex_compiled", environment={"PERF_XLA": "1"}),
        replace(MATEX, name="released", python="released_python"),
        replace(MATEX, name="matex_local", shares=2, environment={"MATEX_BATCH": "local"}),
        replace(MATEX, name="matex_stock", environment={"MATEX_KERNELS": "stock"}),
        replace(MATEX, name="matex_no_overlap", environment={"MATEX_OVERLAP": "0"}),
        replace(MATEX, name="matex_fp16", environment={"MATEX_COMPRESSION": "fp16"}),
        replace(MATEX, name="matex_bf16", environment={"MATEX_COMPRESSION": "bf16"}),
        Contender("mpi4py", "with_mpi4py.py"),
        # A stopped worker would miss its peer's health checks. An idle one does not spin.
        Contender("mirrored", "with_mirrored.py", mpi=False, stop_when_idle=False),
        replace(_CEILING, name="ceiling_tf215", python=TF_215),
        replace(MATEX, name="matex_tf215", python=TF_215),
        _horovod("horovod", cycle_ms=5, fusion_mib=0, groups=0),
        _horovod("horovod_stock", cycle_ms=1, fusion_mib=128, groups=0),
        _horovod("horovod_fused", cycle_ms=5, fusion_mib=8, groups=0),
        _horovod("horovod_grouped", cycle_ms=5, fusion_mib=128, groups=1),
    )
}

# Those that communicate nothing gain nothing from a second link, apart from the ceiling, which
# every table needs from its own rounds.
_EVERY_LINK = ["ceiling", "matex", "mpi4py", "mirrored", "matex_tf215", "horovod"]


def default_names(tcp: bool, model: str) -> list[str]:
    if tcp:
        return _EVERY_LINK + (["matex_no_overlap"] if model == "balanced" else [])
    return ["one_core", *SERIAL, "released", *_EVERY_LINK, "matex_local"]
