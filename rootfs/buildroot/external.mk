include $(BR2_EXTERNAL_KXLAB_PATH)/package/kxlab-guest/kxlab-guest.mk
