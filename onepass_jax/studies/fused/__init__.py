"""The fused engine: all the steps of a stretch in one kernel, with a thread for each run.

A step is a few hundred operations on a few dozen numbers, so a thread can keep its run's state in
registers. `translate` writes the traced step as C, `kernel` puts that in a loop, `launch` compiles
and starts it, and `lane` checks it against XLA. XLA still draws the examples, so any sampler works.

Pallas would not serve: its Triton back end is deprecated, and its Mosaic GPU back end lacks `pow`
and `log1p`. C also compiles for a CPU, where it can be tested.

Compiled for an H100 by NVRTC 13.5, averaged SGD on least squares spills 0, 80 and 4,452 bytes of
registers at d = 10, 30 and 100. Newton spills 12 and 1,268 at d = 10 and 13. No kernel has been
timed on a GPU. The goal on an H100 is 30 times the speed of `vmap(scan)` at 1,024 runs, and half
that of drawing alone at 32,768.
"""
