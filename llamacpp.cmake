# llama-cpp-python forces this library on, and never loads it. It is slow to compile.
# A plain variable takes precedence over the forced one.
set(LLAMA_BUILD_COMMON OFF)
