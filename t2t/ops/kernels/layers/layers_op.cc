// The kernels behind the layers, for CPUs. They are one library, so that they share one pool of
// threads, and one file to compile, since TensorFlow's headers take most of that time.
#include "layers/adam_ops.h"
#include "layers/attention_ops.h"
#include "layers/beam_ops.h"
#include "layers/channel_ops.h"
#include "layers/dense_ops.h"
#include "layers/row_ops.h"

// For ops/side_by_side.py.
extern "C" void T2tCountGraphs(int change) { t2t::side_by_side += change; }
