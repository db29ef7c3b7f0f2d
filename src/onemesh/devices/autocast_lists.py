"""How autocast treats each op on CUDA. torch applies its own lists only to tensors that say `cuda`."""

import enum


class Cast(enum.Enum):
    LOWER = "inputs are cast to autocast's dtype"
    FLOAT32 = "inputs are cast to float32"
    FLOAT32_RESULT = "the op is asked for a result in float32"
    WIDEST = "inputs are cast to the widest of their dtypes"


_LISTS = {
    Cast.LOWER: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv
        conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
        _convolution _convolution.deprecated cudnn_convolution cudnn_convolution_transpose prelu
        gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell
        scaled_dot_product_attention _scaled_dot_product_flash_attention
    """,
    # torch refuses `binary_cross_entropy` under CUDA's autocast, for want of a safe dtype. This one is safe.
    Cast.FLOAT32: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        reciprocal rsqrt sinh softplus tan
        group_norm layer_norm native_layer_norm rms_norm renorm frobenius_norm.dim nuclear_norm nuclear_norm.dim
        cdist cosine_similarity dist logsumexp pdist
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss
        kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    Cast.FLOAT32_RESULT: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int norm.Scalar
        norm.ScalarOpt_dim prod prod.dim_int softmax.int sum sum.dim_IntList
    """,
    Cast.WIDEST: "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
}
CUDA_CASTS = {name: cast for cast, names in _LISTS.items() for name in names.split()}
