/* It is linked against NVIDIA's runtime with an RPATH, and prints what the stand-in answers in its place. */
#include <stdio.h>

int cudaRuntimeGetVersion(int *), cudaGetDeviceProperties(void *, int);

int main(void)
{
	int version, properties[300];
	if (cudaRuntimeGetVersion(&version) || cudaGetDeviceProperties(properties, 0))
		return 1;
	int multiprocessors = properties[(version < 13000 ? 388 : 384) / sizeof(int)];
	printf("%d %s %d\n", version, (char *)properties, multiprocessors);
}
