// The kernels behind the layers, for CPUs. They are one library, so that they share one crew of
// threads, and one file to compile, since TensorFlow's headers take most of that time.
#include "adam_ops.h"
#include "attention_ops.h"
#include "dense_ops.h"
#include "row_ops.h"
