"""What a NativeModel holds on to."""

import gc
import weakref

from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.direct import describe
from tests.support.files import TINY


def test_closing_a_model_that_was_never_loaded_releases_its_checkpoint():
    model = TorchBackend(Device()).open(describe(TINY), 1 << 30)
    checkpoint = weakref.ref(model.load_plan.checkpoint)
    model.close()
    gc.collect()
    assert checkpoint() is None
