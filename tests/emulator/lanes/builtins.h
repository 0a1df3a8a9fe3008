// The AMD builtins that the emulator knows, with the types that clang gives them. On the host they
// are ordinary functions.
#pragma once

namespace lanes {

template <class T, int kCount>
using Vector [[gnu::vector_size(sizeof(T) * kCount)]] = T;

using Halves2 = Vector<_Float16, 2>;
using Halves4 = Vector<_Float16, 4>;
using Halves8 = Vector<_Float16, 8>;
using Halves16 = Vector<_Float16, 16>;
using Shorts4 = Vector<short, 4>;
using Shorts8 = Vector<short, 8>;
using Shorts16 = Vector<short, 16>;
using BFloats2 = Vector<__bf16, 2>;
using BFloats8 = Vector<__bf16, 8>;
using Words2 = Vector<unsigned, 2>;
using Ints2 = Vector<int, 2>;
using Ints4 = Vector<int, 4>;
using Ints8 = Vector<int, 8>;
using Floats4 = Vector<float, 4>;
using Floats8 = Vector<float, 8>;

[[noreturn]] void trap();

}  // namespace lanes

unsigned __builtin_amdgcn_workitem_id_x();
unsigned __builtin_amdgcn_workgroup_id_x();
unsigned __builtin_amdgcn_workgroup_id_y();
unsigned short __builtin_amdgcn_workgroup_size_x();
unsigned __builtin_amdgcn_grid_size_x();

void __builtin_amdgcn_fence(int order, const char* scope, ...);
void __builtin_amdgcn_s_barrier();
void __builtin_amdgcn_s_waitcnt(int counts);
void __builtin_amdgcn_s_setprio(short priority);
void __builtin_amdgcn_wave_barrier();
void __builtin_amdgcn_sched_barrier(int mask);
void __builtin_amdgcn_sched_group_barrier(int mask, int size, int group);

lanes::Words2 __builtin_amdgcn_permlane16_swap(unsigned first, unsigned second, bool, bool);
lanes::Words2 __builtin_amdgcn_permlane32_swap(unsigned first, unsigned second, bool, bool);
int __builtin_amdgcn_readfirstlane(int value);
int __builtin_amdgcn_ds_bpermute(int byte_address, int value);

unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors);
float __builtin_amdgcn_exp2f(float value);
float __builtin_amdgcn_rcpf(float value);
float __builtin_amdgcn_rsqf(float value);
float __builtin_amdgcn_fmed3f(float a, float b, float c);
int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high);
float __builtin_amdgcn_fdot2(lanes::Halves2 a, lanes::Halves2 b, float c, bool clamp);
int __builtin_amdgcn_sdot4(int a, int b, int c, bool clamp);

lanes::Halves2 __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(unsigned word, float scale, bool high);
lanes::Halves2 __builtin_amdgcn_cvt_scalef32_pk_f16_bf8(unsigned word, float scale, bool high);
lanes::BFloats2 __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(unsigned word, float scale, bool high);
lanes::BFloats2 __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(unsigned word, float scale, bool high);

lanes::Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(lanes::Halves16 a, lanes::Halves16 b,
                                                          lanes::Floats8 c);
lanes::Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(lanes::Shorts16 a, lanes::Shorts16 b,
                                                           lanes::Floats8 c);
lanes::Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(lanes::Halves8 a, lanes::Halves8 b,
                                                                lanes::Floats8 c);
lanes::Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(lanes::Shorts8 a, lanes::Shorts8 b,
                                                                 lanes::Floats8 c);
lanes::Floats4 __builtin_amdgcn_mfma_f32_16x16x16f16(lanes::Halves4 a, lanes::Halves4 b,
                                                     lanes::Floats4 c, int cbsz, int abid,
                                                     int blgp);
lanes::Floats4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(lanes::Shorts4 a, lanes::Shorts4 b,
                                                         lanes::Floats4 c, int cbsz, int abid,
                                                         int blgp);
lanes::Floats4 __builtin_amdgcn_mfma_f32_16x16x32_f16(lanes::Halves8 a, lanes::Halves8 b,
                                                      lanes::Floats4 c, int cbsz, int abid,
                                                      int blgp);
lanes::Floats4 __builtin_amdgcn_mfma_f32_16x16x32_bf16(lanes::BFloats8 a, lanes::BFloats8 b,
                                                       lanes::Floats4 c, int cbsz, int abid,
                                                       int blgp);

lanes::Ints8 __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(bool a_is_signed, lanes::Ints4 a,
                                                        bool b_is_signed, lanes::Ints4 b,
                                                        lanes::Ints8 c, bool clamp);
lanes::Floats8 __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(lanes::Ints2 a, lanes::Ints2 b,
                                                                    lanes::Floats8 c);
lanes::Ints8 __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(bool a_is_signed, lanes::Ints2 a,
                                                              bool b_is_signed, lanes::Ints2 b,
                                                              lanes::Ints8 c, bool clamp);
lanes::Ints4 __builtin_amdgcn_mfma_i32_16x16x16i8(int a, int b, lanes::Ints4 c, int cbsz, int abid,
                                                  int blgp);
lanes::Ints4 __builtin_amdgcn_mfma_i32_16x16x32_i8(long a, long b, lanes::Ints4 c, int cbsz,
                                                   int abid, int blgp);
lanes::Floats4 __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(long a, long b, lanes::Floats4 c,
                                                          int cbsz, int abid, int blgp);
lanes::Ints4 __builtin_amdgcn_mfma_i32_16x16x64_i8(lanes::Ints4 a, lanes::Ints4 b, lanes::Ints4 c,
                                                   int cbsz, int abid, int blgp);
lanes::Floats4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(lanes::Ints8 a, lanes::Ints8 b,
                                                                lanes::Floats4 c, int a_type,
                                                                int b_type, int a_scale_byte,
                                                                int a_scale, int b_scale_byte,
                                                                int b_scale);
