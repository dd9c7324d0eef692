"""What all launch code builds on."""

from moempi.devices._kernels import Kernels
from moempi.devices.cuda._arrays import CudaArrays
from moempi.devices.cuda._buffer import DeviceArray


class KernelBase(Kernels[DeviceArray]):
    arrays: CudaArrays

    def __init__(self, arrays: CudaArrays) -> None:
        self.arrays, self.streams, self.launch = arrays, arrays.streams, arrays.launch
