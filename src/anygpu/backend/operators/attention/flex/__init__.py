"""`flex_attention`: its functions are traced once, and lowered into the fused attention kernels."""
