/* Prints what valid and invalid calls give, in a form that depends on no address, key or name. */
#pragma once

#include "../scenarios/endpoint.h"

/* For calls that return an errno, and for those that return an object. */
#define STATUS(call) printf("%s: %d\n", #call, (call))
#define OBJECT(call) (errno = 0, report(#call, (call)))
void *report(const char *call, void *object);

void library_calls(void);
void damaged_ioctls(void);
