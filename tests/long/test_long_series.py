from support.long_series import check_series_under_limit


def test_each_patch_takes_200_patches_under_the_usual_descriptor_limit(tmp_path):
    check_series_under_limit(tmp_path, patch_count=200, descriptor_limit=1024)
