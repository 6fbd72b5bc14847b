"""What this family adds to `nn` and `nn.functional`."""

from minifw.nn.modules.loss import CTCLoss
from minifw.nn.modules.rnn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from minifw.ops.ctc import ctc_loss
from minifw.ops.recurrent import fused_gru, fused_lstm
from minifw.ops.rnnt import rnnt_loss

FUNCTIONS: list[object] = [ctc_loss, fused_gru, fused_lstm, rnnt_loss]
LAYERS: list[object] = [CTCLoss, GRU, GRUCell, LSTM, LSTMCell, RNN, RNNCell]
