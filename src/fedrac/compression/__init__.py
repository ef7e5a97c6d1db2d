"""Send fewer bytes, up and down. What a message leaves out goes into a later one."""
