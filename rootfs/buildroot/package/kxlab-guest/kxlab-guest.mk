# SPDX-License-Identifier: GPL-2.0-only
# The sources lie beside this tree, as they do in a checkout of kxlab.

KXLAB_GUEST_SITE = $(BR2_EXTERNAL_KXLAB_PATH)/../guest
KXLAB_GUEST_SITE_METHOD = local
KXLAB_GUEST_LICENSE = GPL-2.0-only
KXLAB_GUEST_ARCH_DIR = $(BR2_EXTERNAL_KXLAB_PATH)/../../arches/$(call qstrip,$(BR2_PACKAGE_KXLAB_GUEST_ARCH))

define KXLAB_GUEST_BUILD_CMDS
	$(TARGET_MAKE_ENV) $(MAKE) -C $(@D) CC="$(TARGET_CC)" ARCH_DIR=$(KXLAB_GUEST_ARCH_DIR) O=$(@D)
endef

define KXLAB_GUEST_INSTALL_TARGET_CMDS
	$(INSTALL) -D -m 0755 $(@D)/init $(TARGET_DIR)/usr/bin/kxlab-guest
endef

$(eval $(generic-package))
