// SPDX-License-Identifier: GPL-2.0-only
/* The entry point of a standalone benchmark program, which init runs as a step. */
#include "guest.h"

static struct test *tests, **list_tail = &tests;

void register_test(struct test *test)
{
	/* Tests that the library defines are run only by init. */
	if (!strchr(test->file, '/'))
		return;
	*list_tail = test;
	list_tail = &test->next;
}

int main(void)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	CHECK(tests, "the file defines no TEST");
	mark_init();
	for (struct test *test = tests; test; test = test->next)
		test->run();
	return 0;
}
