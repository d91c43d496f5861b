/* Runs the one scenario that is named. Its exit status says whether every check held. */
#include "endpoint.h"

static struct {
	const char *name;
	void (*run)(void);
} scenarios[128];
static unsigned count;

void add_scenario(const char *name, void (*run)(void))
{
	CHECK(count < sizeof(scenarios) / sizeof(scenarios[0]));
	scenarios[count].name = name;
	scenarios[count++].run = run;
}

int main(int argc, char **argv)
{
	for (unsigned i = 0; argc == 2 && i < count; i++) {
		if (!strcmp(argv[1], scenarios[i].name)) {
			scenarios[i].run();
			return 0;
		}
	}
	fprintf(stderr, "name one of this build's scenarios\n");
	return 2;
}
