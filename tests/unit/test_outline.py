from kxlab.source.outline import Outline

TEXT = """\
#define TWICE(x) \\
	((x) + (x))

/* f(not a function) */
static __printf(1, 2) int
first(const char *format, ...)
	__releases(lock)
{
	if (ready(a,
		b))
		go();
#ifdef CONFIG_A
	a();
#else
	b();
#endif
}

struct thing {
	int (*op)(void);
};
static inline void stub(void) { }

SYSCALL_DEFINE0(sync)
{
	return 0;
}
"""
OUTLINE = Outline("a.c", TEXT)


def test_functions():
    actual = [
        (function.name, function.first_line, function.body_line, function.last_line)
        for function in OUTLINE.functions
    ]
    assert actual == [("first", 5, 8, 17), ("stub", 22, 22, 22), ("", 24, 25, 27)]


def test_macros_and_conditions():
    assert OUTLINE.macros == {1: "TWICE", 2: "TWICE"}
    conditions = {
        line_number: [region.description for region in OUTLINE.get_regions(line_number)]
        for line_number in (11, 12, 13, 15)
    }
    assert conditions == {
        11: [],
        12: [],
        13: ["#ifdef CONFIG_A"],
        15: ["the #else of #ifdef CONFIG_A"],
    }


def test_a_statement_includes_its_continuation_lines_but_not_its_guard():
    assert list(OUTLINE.get_statement_lines(10)) == [9, 10]
    assert list(OUTLINE.get_statement_lines(11)) == [11]
