"""The kernels that slide a window over images: convolution and pooling."""
