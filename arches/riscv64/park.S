/*
 * Where secondary harts wait, outside the firmware, until Linux starts them.
 *
 * The OpenSBI that QEMU has before 8.1 marks a hart as starting, then stores its entry address,
 * then interrupts it. A hart that polls for the mark can run between the first two steps, and it
 * then enters Linux as a second boot CPU. A hart that waits for the interrupt cannot.
 */
#define SOFTWARE_INTERRUPT 8
#define RESET_VECTOR 0x1000

	.globl	_start
_start:
	csrsi	mie, SOFTWARE_INTERRUPT
1:	wfi
	csrr	t0, mip
	andi	t0, t0, SOFTWARE_INTERRUPT
	beqz	t0, 1b
	csrci	mie, SOFTWARE_INTERRUPT
	li	t0, RESET_VECTOR
	jr	t0
