"""What detectors need: pooling over boxes, suppressing those that overlap, and deformable convolution."""
