subdir(arch)
