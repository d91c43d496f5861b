/*
 * libcudart.so.N. It has the few functions whose ABI depends on N, and gets the rest from the stand-in.
 * VERSION is in the form of CUDART_VERSION.
 */
#include <stddef.h>

int cudaGetDeviceProperties_v2(void *properties, int device);
int softefa_device_properties_13(void *properties, int device);
int cudaMemcpyBatchAsync_softefa(void **to, void **from, size_t *lengths, size_t count, void *stream);

int cudaRuntimeGetVersion(int *version)
{
	*version = VERSION;
	return 0;
}

int cudaGetDeviceProperties(void *properties, int device)
{
	enum { SIZE_IN_11 = 728, SIZE_IN_12 = 1032 };
	char longer[SIZE_IN_12];
	if (VERSION >= 13000)
		return softefa_device_properties_13(properties, device);
	int status = cudaGetDeviceProperties_v2(longer, device);
	if (!status)
		__builtin_memcpy(properties, longer, SIZE_IN_11);
	return status;
}

int cudaMemcpyBatchAsync(void **to, void **from, size_t *lengths, size_t count, void *attributes, size_t *indexes,
			 size_t attribute_count,
#if VERSION < 13000
			 size_t *failed_index,
#endif
			 void *stream)
{
	return cudaMemcpyBatchAsync_softefa(to, from, lengths, count, stream);
}

#if VERSION < 12000
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, unsigned long long flags, int *outcome);
int cudaGetDriverEntryPointByVersion_ptsz(const char *name, void **function, int version, unsigned long long flags, int *outcome);

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags)
{
	return cudaGetDriverEntryPointByVersion(name, function, VERSION, flags, NULL);
}

int cudaGetDriverEntryPoint_ptsz(const char *name, void **function, unsigned long long flags)
{
	return cudaGetDriverEntryPointByVersion_ptsz(name, function, VERSION, flags, NULL);
}
#endif
