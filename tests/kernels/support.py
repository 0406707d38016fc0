"""The convolution's two passes, as plain functions."""

from puzzle.kernels.conv import ConvBackward, ConvForward


def conv2d(*args, **options):
    return ConvForward(*args, **options).run()


def conv2dBackward(*args, **options):
    return ConvBackward(*args, **options).run()
