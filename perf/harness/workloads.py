"""The size of each benchmark, apart from `models.py` so that drivers need no TensorFlow.

The paper's four networks keep their layers and their 1,000 classes. Their images and batches
shrink until a step takes under a second on one core. That removes far more arithmetic than
parameters, so communication weighs more here than it does at full size on two nodes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    batch: int  # Global: ranks share it.
    size: int  # The side of an image, the length of a sequence or the number of features.
    adam: bool = False  # Or else momentum.
    decay: float = 0  # Of the weights, which makes Adam AdamW.


# Each is named after its model. `_full` has the paper's images.
WORKLOADS = {
    "alexnet": Workload(batch=160, size=67),
    "googlenet": Workload(batch=64, size=64),
    "inception_v3": Workload(batch=40, size=75),
    "resnet50": Workload(batch=12, size=64),
    "transformer": Workload(batch=48, size=64),
    "mlp": Workload(batch=64, size=2048),
    "segmentation": Workload(batch=16, size=128),
    "volume": Workload(batch=1, size=96),
    "field": Workload(batch=2, size=180),
    "sequence": Workload(batch=1, size=2048),
    "mlp_adam": Workload(batch=64, size=2048, adam=True),
    "transformer_adam": Workload(batch=48, size=64, adam=True),
    "alexnet_full": Workload(batch=64, size=227),
    "googlenet_full": Workload(batch=16, size=224),
    "inception_v3_full": Workload(batch=8, size=299),
    "resnet50_full": Workload(batch=8, size=224),
    "operator": Workload(batch=1, size=256),
    "graph": Workload(batch=20_000, size=20_000),
    "language": Workload(batch=8, size=64, adam=True, decay=0.004),
    "language_50m": Workload(batch=8, size=64, adam=True),
    "balanced": Workload(batch=5632, size=512),
    "tiny": Workload(batch=64, size=128),
}
BY_REQUEST = (
    *("operator", "graph", "language", "language_50m", "balanced", "tiny"),
    *(name for name in WORKLOADS if name.endswith("_full")),
)

# For the projection: the usual ImageNet images, and global batches that we chose.
FULL_SIZE = {
    "alexnet": Workload(batch=256, size=227),
    "googlenet": Workload(batch=256, size=224),
    "inception_v3": Workload(batch=128, size=299),
    "resnet50": Workload(batch=64, size=224),
}
