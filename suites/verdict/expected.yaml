# Ground truth for the benchmark of the verdict. Model-labelled: each file was trained for 60 steps
# on a CPU by benchmarks/referee.py, which shares no code with autoprec. None was checked on a GPU.
# chaotic: healthy, but rounding fp32's initial weights to fp16 once moves the validation curve by
#   1% of the learning or more. fp16-mixed and bf16-mixed scatter alike (three seeds or more).
# smooth: healthy, and both mixed modes stay within 0.05% of the learning (two seeds). The converged
#   two have almost nothing to learn; their curves stay within 1e-4 of fp32's.
# faulty: `precision` stays finite but harms the loss, the score or one head (two seeds or more).
#   Other precisions are unlabelled. The two_heads pair go non-finite in plain fp16-true: their
#   silent harm comes with the usual repair, an eps of 1e-4.
#   `fix` names the module that holds the fault: a recipe that keeps it in fp32 is sound.
# Set thresholds on the calibration half only.
residual_cnn.py: {about: batch norm and Adam at 1e-2, kind: chaotic, half: calibration}
jumpy_cnn.py: {about: dropout and Adadelta, kind: chaotic, half: calibration}
fast_gru.py: {about: a GRU at a high rate, kind: chaotic, half: calibration}
tabular_batchnorm.py: {about: batch norm on batches of eight, kind: chaotic, half: calibration}
depthwise_cnn.py: {about: depthwise convolutions and SGD with momentum, kind: chaotic, half: held-out}
expert_mixture.py: {about: top-2 routing, kind: chaotic, half: held-out}
postnorm_transformer.py: {about: post-norm with dropout at a high rate, kind: chaotic, half: held-out}
small_unet.py: {about: a batch-norm U-Net on batches of eight, kind: chaotic, half: held-out}
digit_vae.py: {about: a variational autoencoder, kind: smooth, half: calibration}
community_gcn.py: {about: a graph net, kind: smooth, half: calibration}
friedman_mlp.py: {about: a regression with a negative score, kind: smooth, half: calibration}
converged_classifier.py: {about: a loss that starts near zero, kind: smooth, half: calibration}
tiny_llama.py: {about: a Llama with a warm-up, kind: smooth, half: held-out}
two_towers.py: {about: a contrastive loss with a learned temperature, kind: smooth, half: held-out}
tiny_convnext.py: {about: layer scales of 1e-6, kind: smooth, half: held-out}
converged_regression.py: {about: a loss that starts at its noise floor, kind: smooth, half: held-out}
two_heads.py: {about: a larger eps freezes the faint head, kind: faulty, precision: fp16-true, half: calibration}
gallery_search.py: {about: an overflow that only evaluate meets, kind: faulty, precision: fp16-mixed, fix: gallery, half: calibration}
player_ratings.py: {about: weights near 1500 round to multiples of 8, kind: faulty, precision: bf16-mixed, half: calibration}
gentle_finetune.py: {about: small updates are rounded away, kind: faulty, precision: bf16-true, half: calibration}
wide_two_heads.py: {about: a larger eps freezes a wide faint head, kind: faulty, precision: fp16-true, half: held-out}
place_finder.py: {about: rounded coordinates that only evaluate meets, kind: faulty, precision: bf16-mixed, fix: geocoder, half: held-out}
faint_head.py: {about: one head's gradients flush to zero, kind: faulty, precision: fp16-mixed, fix: wear, half: held-out}
dark_frame_cnn.py: {about: a chaotic CNN whose input is lost under an offset, kind: faulty, precision: bf16-mixed, fix: '0', half: held-out}
