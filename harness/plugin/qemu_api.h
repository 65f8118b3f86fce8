/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The few entry points of QEMU's plugin interface that the plugin calls. Distributions do not ship
 * QEMU's own header. QEMU_API is the version of the interface to build for.
 */
#ifndef KXLAB_QEMU_API_H
#define KXLAB_QEMU_API_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORTED [[gnu::visibility("default")]]

constexpr int CALLBACK_READS_NO_REGISTERS = 0;

struct qemu_plugin_tb;
struct qemu_plugin_insn;

size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb *);
struct qemu_plugin_insn *qemu_plugin_tb_get_insn(const struct qemu_plugin_tb *, size_t);
uint64_t qemu_plugin_insn_vaddr(const struct qemu_plugin_insn *);
void *qemu_plugin_insn_haddr(const struct qemu_plugin_insn *);
size_t qemu_plugin_insn_size(const struct qemu_plugin_insn *);
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb *, void (*)(unsigned int, void *),
					  int, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(struct qemu_plugin_insn *,
					    void (*)(unsigned int, void *), int, void *);

#if QEMU_API >= 3
size_t qemu_plugin_insn_data(const struct qemu_plugin_insn *, void *, size_t);
#define copy_instruction(insn, destination, size) qemu_plugin_insn_data(insn, destination, size)
#else
const void *qemu_plugin_insn_data(const struct qemu_plugin_insn *);
#define copy_instruction(insn, destination, size) \
	memcpy(destination, qemu_plugin_insn_data(insn), size)
#endif

#if QEMU_API >= 7
#define TRANSLATION_PARAMETERS struct qemu_plugin_tb *tb, void *
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(TRANSLATION_PARAMETERS), void *);
#define register_translation_callback(id, callback) \
	qemu_plugin_register_vcpu_tb_trans_cb(id, callback, nullptr)
#else
#define TRANSLATION_PARAMETERS uint64_t, struct qemu_plugin_tb *tb
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(TRANSLATION_PARAMETERS));
#define register_translation_callback(id, callback) \
	qemu_plugin_register_vcpu_tb_trans_cb(id, callback)
#endif

#endif
