"""The benchmark's own step, over and over, as a script for `matex plan`.

Usage: rehearsed.py MODEL BATCH SIZE
"""

import sys
import time
from dataclasses import replace

from harness.workloads import WORKLOADS

from workers.trainer import Exchange, Trainer

name, batch, size = sys.argv[1:]
WORKLOADS[name] = replace(WORKLOADS[name], batch=int(batch), size=int(size))
trainer = Trainer(Exchange())
trainer.build(name, shares=1)
trainer.run(1000, time.monotonic())
