/* A Vulkan driver that is lavapipe, but claims a real card's limit on the size of a buffer.

   llama.cpp keeps any tensor of over 128 MiB off lavapipe, so it would place a large model as it
   does on no card. This one is good for sizing a model, and not for running it. */

#include <dlfcn.h>
#include <string.h>
#include <vulkan/vk_icd.h>

static PFN_vkGetPhysicalDeviceProperties2 properties;

static void *lavapipe(const char *name) { return dlsym(dlopen(LAVAPIPE, RTLD_NOW), name); }

static void roomy(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *answer) {
    properties(device, answer);
    answer->properties.limits.maxStorageBufferRange = UINT32_MAX;
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((PFN_vk_icdNegotiateLoaderICDInterfaceVersion)lavapipe(__func__))(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vkVoidFunction own = ((PFN_vkGetInstanceProcAddr)lavapipe(__func__))(instance, name);
    if (!own || strcmp(name, "vkGetPhysicalDeviceProperties2")) return own;
    properties = (PFN_vkGetPhysicalDeviceProperties2)own;
    return (PFN_vkVoidFunction)roomy;
}
