#include "transcript.h"

void *report(const char *call, void *object)
{
	printf("%s: %d\n", call, object ? 0 : errno);
	return object;
}

int main(void)
{
	library_calls();
	damaged_ioctls();
	puts("the end");
	return 0;
}
