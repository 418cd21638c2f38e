// The ops that have libnd4j's operands here too. native_call.h explains the lines.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

constexpr CustomRule kCustom[] = {
    {"cholesky", "cholesky(a)"},
    {"solve", "solve(a b); use_adjoint=B0"},
    {"triangular_solve", "triangular_solve(a b); is_lower=B0 use_adjoint=B1"},
    {"lu", "lu(a) -> lu p"},
    {"qr", "qr(a) -> q r; full_matrices=B0"},
    {"svd", "svd(a) -> s u v; full_uv=?I0 calc_uv=?I1"},
    {"lstsq solve_ls", "lstsq(a b); l2_factor=T0"},
    {"matrix_inverse", "matrix_inverse(a)"},
    {"logdet", "logdet(a)"},
    {"log_matrix_determinant", "log_matrix_determinant(a)"},
    {"sqrtm", "sqrtm(a)"},
    {"eig", "eig(a) -> values vectors"},

    {"diag", "diag(x)"},
    {"diag_part DiagPart", "diag_part(x)"},
    {"matrix_diag", "matrix_diag(d)"},
    {"matrix_diag_part", "matrix_diag_part(x)"},
    {"matrix_set_diag MatrixSetDiag", "matrix_set_diag(x d)"},
    {"trace", "trace(x)"},
    {"matrix_band_part band_part",
     "matrix_band_part(x [#below] [#above]); min_lower=I0 max_upper=I1"},
    {"triu", "triu(x); diag=I0", kLast},
    {"cross", "cross(a b)"},

    {"lgamma", "lgamma(x)"},
    {"digamma", "digamma(x)"},
    {"polygamma polyGamma PolyGamma", "polygamma(n x)"},
    {"zeta Zeta", "zeta(x q)"},
    {"igamma", "igamma(a x)"},
    {"igammac", "igammac(a x)"},
    {"betainc", "betainc(a b x)"},

    {"ctc_loss", "ctc_loss(#labels logits #label_lengths #logit_lengths); blank_index=I0"},
    {"softmax_cross_entropy_loss_with_logits",
     "softmax_cross_entropy_loss_with_logits(logits labels); classes_dim=I0", kLoss, Role::kLoss},
    {"sparse_softmax_cross_entropy_loss_with_logits",
     "sparse_softmax_cross_entropy_loss_with_logits(#labels logits)"},
    {"weighted_cross_entropy_with_logits",
     "weighted_cross_entropy_with_logits(targets logits weights)"},
    {"l2_loss", "l2_loss(x)"},

    {"segment_sum", "segment_sum(x #ids)", kLast},
    {"segment_mean", "segment_mean(x #ids)", kLast},
    {"segment_prod", "segment_prod(x #ids)", kLast},
    {"segment_max", "segment_max(x #ids)", kLast},
    {"segment_min", "segment_min(x #ids)", kLast},
    {"unsorted_segment_sum", "unsorted_segment_sum(x #ids [#count]); num_of_classes=I0", kLast},
    {"unsorted_segment_mean", "unsorted_segment_mean(x #ids [#count]); num_of_classes=I0", kLast},
    {"unsorted_segment_prod", "unsorted_segment_prod(x #ids [#count]); num_of_classes=I0", kLast},
    {"unsorted_segment_max", "unsorted_segment_max(x #ids [#count]); num_of_classes=I0", kLast},
    {"unsorted_segment_min", "unsorted_segment_min(x #ids [#count]); num_of_classes=I0", kLast},
    {"unsorted_segment_sqrt_n", "unsorted_segment_sqrt_n(x #ids [#count]); num_of_classes=I0",
     kLast},
    {"dynamic_partition", "dynamic_partition(x #ids) -> pieces...; num_partition=I0"},
    {"confusion_matrix", "confusion_matrix(#labels #predictions [weights]); num_classes=I0"},

    {"rgb_to_hsv", "rgb_to_hsv(x); dim_c=I0"},
    {"hsv_to_rgb", "hsv_to_rgb(x); dim_c=I0"},
    {"rgb_to_grs", "rgb_to_grs(x); dim_c=I0"},
    {"rgb_to_yuv", "rgb_to_yuv(x); dim_c=I0"},
    {"yuv_to_rgb", "yuv_to_rgb(x); dim_c=I0"},
    {"rgb_to_yiq", "rgb_to_yiq(x); dim_c=I0"},
    {"yiq_to_rgb", "yiq_to_rgb(x); dim_c=I0"},
    {"adjust_hue", "adjust_hue(x [delta]); delta=T0 dim_c=I0"},
    {"adjust_saturation", "adjust_saturation(x [factor]); factor=T0 dim_c=I0"},
    {"adjust_contrast", "adjust_contrast(x [factor]); factor=T0"},
    {"adjust_contrast_v2", "adjust_contrast_v2(x [factor]); factor=T0"},
    {"resize_bilinear", "resize_bilinear(x #size=I); align_corners=B0 half_pixel_center=B1"},
    {"resize_nearest_neighbor",
     "resize_nearest_neighbor(x #size=I); align_corners=B0 half_pixel_center=B1"},
    {"resize_bicubic", "resize_bicubic(x #size); align_corners=B0 half_pixel_align=B1"},
    {"resize_area", "resize_area(x #size=I); align_corners=B0"},
    {"resize_images",
     "resize_images(x #size); method=I0:bilinear|nearest|bicubic|area align_corners=B0"},
    {"image_resize",
     "image_resize(x #size); !B0 antialias=B1 "
     "method=I0:bilinear|nearest|bicubic|area|gaussian|lanczos3|lanczos5|mitchellcubic"},
    {"crop_and_resize",
     "crop_and_resize(images boxes #box_indexes #size); method=I0:bilinear|nearest "
     "extrapolation_val=T0"},
    {"extract_image_patches",
     "extract_image_patches(x); ksize_rows=I0 ksize_cols=I1 kstride_rows=I2 kstride_cols=I3 "
     "krate_rows=I4 krate_cols=I5 is_same=?I6"},
    {"non_max_suppression_v3",
     "non_max_suppression_v3(boxes scores [#most] [overlap] [score]); max_output_size=I0 "
     "overlay_threshold=T0 score_threshold=T1"},
    {"non_max_suppression_overlaps",
     "non_max_suppression_overlaps(overlaps scores [#most] [overlap] [score]); max_output_size=I0 "
     "overlay_threshold=T0 score_threshold=T1"},
    {"draw_bounding_boxes", "draw_bounding_boxes(images boxes colors)"},

    {"sruCell", "sruCell(x c0 w b) -> h c"},
    {"sru", "sru(x w b c0 [mask]) -> h c"},
    {"sru_bi", "sru_bi(x w b c0 [mask]) -> h c"},
    {"gruCell", "gruCell(x h0 w_ru w_c b_ru b_c) -> r u c h", kEachOutput},
    {"lstmCell",
     "lstmCell(x h0 c0 w_x w_h w_c w_p b) -> h c; peephole=?I0 projection=?I1 "
     "clipping_cell_value=T0 clipping_proj_value=T1 forget_bias=T2"},
    {"lstmBlockCell",
     "lstmBlockCell(x c0 y0 w w_ci w_cf w_co b) -> i c f o z h y; peephole=?I0 forget_bias=T0 "
     "clipping_cell_value=T1"},
    {"lstmBlock",
     "lstmBlock(#max_length x c0 y0 w w_ci w_cf w_co b) -> i c f o z h y; peephole=?I0 "
     "data_format=I1 forget_bias=T0 clipping_cell_value=T1"},

    {"percentile",
     "percentile(x); q=T0 interpolation=T1:lower|higher|nearest_lower keep_dims=?T2 axes=I0..."},
    {"nth_element", "nth_element(x #n); reverse=?I0"},
    {"clipbynorm", "clipbynorm(x [clip_norm]); clip_norm=T0 axes=I0...", kLast},
    {"clip_by_global_norm", "clip_by_global_norm(x...) -> results...; clip_norm=T0"},
    {"histogram", "histogram(x); num_bins=I0"},
    {"fake_quant_with_min_max_vars fake_quant_with_min_max_vars_per_channel",
     "fake_quant_with_min_max_vars(x min max); num_bits=I0 narrowed=B0"},

    {"sgd_updater", "sgd_updater(gradient [rate]); rate=T0"},
    {"nesterovs_updater", "nesterovs_updater(operands...) -> results...; rate=T0 momentum=T1"},
    {"adam_updater",
     "adam_updater(operands...) -> results...; rate=T0 beta1=T1 beta2=T2 epsilon=T3 iteration=I0"},
    {"ams_grad_updater",
     "ams_grad_updater(operands...) -> results...; rate=T0 beta1=T1 beta2=T2 epsilon=T3 "
     "iteration=I0"},
    {"ada_max_updater",
     "ada_max_updater(operands...) -> results...; rate=T0 beta1=T1 beta2=T2 iteration=I0"},
    {"nadam_updater",
     "nadam_updater(operands...) -> results...; rate=T0 beta1=T1 beta2=T2 epsilon=T3 iteration=I0"},
    {"rms_prop_updater",
     "rms_prop_updater(operands...) -> results...; rate=T0 beta2=T1 epsilon=T2"},
    {"ada_grad_updater", "ada_grad_updater(operands...) -> results...; rate=T0 epsilon=T1"},
    {"ada_delta_updater", "ada_delta_updater(operands...) -> results...; beta2=T0 epsilon=T1"},

    {"random_poisson", "random_poisson(#shape lambda #key); seed=seed", kNone, Role::kRandom},
    {"random_shuffle", "random_shuffle(x #key); seed=seed", kNone, Role::kRandom},
    {"random_crop", "random_crop(x #shape #key); seed=seed", kNone, Role::kRandom},

    {"tear", "tear(x) -> parts...; axes=I0..."},
    {"where_np", "where_np(condition [x] [y]) -> results..."},
    {"tile_to_shape", "tile_to_shape(x); shape=I0...", kLast},
    {"broadcast_dynamic_shape", "broadcast_dynamic_shape(#x #y)"},
    {"broadcastgradientargs BroadcastGradientArgs",
     "broadcastgradientargs(#x #y) -> x_axes y_axes"},
    {"compat_sparse_to_dense", "compat_sparse_to_dense(#indices #shape values [default])"},
    {"bits_hamming_distance", "bits_hamming_distance(x y)"},
    {"compare_and_bitpack", "compare_and_bitpack(x threshold)"},
};

}  // namespace

RuleTable NativeRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
