"""llama.cpp's C API. Importing this module loads and starts the library."""

from infermux_plugins.llama_builds.binding import loaded

lib, mtmd = loaded().llama, loaded().mtmd
