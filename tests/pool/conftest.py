from tests.assets import llama_cpp

llama_cpp.use_home()
