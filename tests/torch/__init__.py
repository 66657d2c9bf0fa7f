"""Whatever needs torch or fastai, in real kernels."""
