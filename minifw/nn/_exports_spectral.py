"""What this family adds to `nn` and `nn.functional`."""

from minifw.ops.concat import transpose_flatten_concat
from minifw.ops.fourier import fft, ifft, irfft, rfft

FUNCTIONS: list[object] = [fft, ifft, irfft, rfft, transpose_flatten_concat]
LAYERS: list[object] = []
