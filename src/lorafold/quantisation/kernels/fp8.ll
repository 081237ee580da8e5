; Decodes and encodes 8-bit floats in LLVM's assembly language, 32 values at a time.
; Each function takes at least one such vector, and a scale for each run of `%run` vectors.
; `fp8.py` fills in the constants of a type. A size is a code, or a float's bits, without the sign.

declare <32 x i8> @llvm.umax.v32i8(<32 x i8>, <32 x i8>)
declare <32 x i32> @llvm.smax.v32i32(<32 x i32>, <32 x i32>)
declare i8 @llvm.vector.reduce.umax.v32i8(<32 x i8>)
declare i32 @llvm.vector.reduce.smax.v32i32(<32 x i32>)

; Returns a vector in which every value is the scale of the vector that has that index.
define internal <32 x float> @scale_of(ptr %scales, i64 %index, i64 %run) alwaysinline {
  %number = udiv i64 %index, %run
  %scale_at = getelementptr float, ptr %scales, i64 %number
  %scale = load float, ptr %scale_at, align 4
  %first = insertelement <32 x float> poison, float %scale, i32 0
  %all = shufflevector <32 x float> %first, <32 x float> poison, <32 x i32> zeroinitializer
  ret <32 x float> %all
}

; Writes each code, read as a float16, times its scale. It returns 1 if all codes are finite.
define i32 @decode(i64 %count, i64 %run, ptr %scales, ptr %stored, ptr %out) {
start:
  br label %vector
vector:
  %index = phi i64 [0, %start], [%next, %vector]
  %peaks = phi <32 x i8> [zeroinitializer, %start], [%new_peaks, %vector]
  %codes_at = getelementptr [32 x i8], ptr %stored, i64 %index
  %codes = load <32 x i8>, ptr %codes_at, align 1
  %sizes = and <32 x i8> %codes, splat (i8 u0x7F)
  %new_peaks = call <32 x i8> @llvm.umax.v32i8(<32 x i8> %peaks, <32 x i8> %sizes)

  %wide = sext <32 x i8> %codes to <32 x i16>
  %shifted = shl <32 x i16> %wide, splat (i16 $half_shift)
  %bits = and <32 x i16> %shifted, splat (i16 $half_mask)
  %halves = bitcast <32 x i16> %bits to <32 x half>
  %levels = fpext <32 x half> %halves to <32 x float>
  %scale = call <32 x float> @scale_of(ptr %scales, i64 %index, i64 %run)
  %values = fmul <32 x float> %levels, %scale

  %out_at = getelementptr [32 x float], ptr %out, i64 %index
  store <32 x float> %values, ptr %out_at, align 4
  %next = add i64 %index, 1
  %is_done = icmp eq i64 %next, %count
  br i1 %is_done, label %done, label %vector
done:
  %peak = call i8 @llvm.vector.reduce.umax.v32i8(<32 x i8> %new_peaks)
  %is_finite = icmp ule i8 %peak, $top_code
  %result = zext i1 %is_finite to i32
  ret i32 %result
}

; Returns the size of the code that is nearest to each float32 size, with ties to even.
define internal <32 x i32> @nearest(<32 x i32> %sizes) alwaysinline {
  ; A normal number loses its low bits, and the difference between the exponents' biases.
  %kept = lshr <32 x i32> %sizes, splat (i32 $dropped_bits)
  %odd = and <32 x i32> %kept, splat (i32 1)
  %tied = add <32 x i32> %sizes, %odd
  %raised = add <32 x i32> %tied, splat (i32 $rounding_offset)
  %normal = lshr <32 x i32> %raised, splat (i32 $dropped_bits)

  ; A subnormal one is rounded by adding it to a power of two whose last bit is worth one step.
  %numbers = bitcast <32 x i32> %sizes to <32 x float>
  %sums = fadd <32 x float> %numbers, splat (float $subnormal_anchor)
  %sum_bits = bitcast <32 x float> %sums to <32 x i32>
  %subnormal = and <32 x i32> %sum_bits, splat (i32 u0xFF)

  %is_subnormal = fcmp olt <32 x float> %numbers, splat (float $least_normal)
  %result = select <32 x i1> %is_subnormal, <32 x i32> %subnormal, <32 x i32> %normal
  ret <32 x i32> %result
}

; Writes the code that is nearest to each value over its scale. A zero keeps its old code, if that
; is a zero of either sign. It returns 1 if every quotient is in the type's reach, and so not NaN.
define i32 @encode(i64 %count, i64 %run, ptr %scales, ptr %target, ptr %old_codes, ptr %out) {
start:
  br label %vector
vector:
  %index = phi i64 [0, %start], [%next, %vector]
  %peaks = phi <32 x i32> [zeroinitializer, %start], [%new_peaks, %vector]
  %values_at = getelementptr [32 x float], ptr %target, i64 %index
  %values = load <32 x float>, ptr %values_at, align 4
  %scale = call <32 x float> @scale_of(ptr %scales, i64 %index, i64 %run)
  %positions = fdiv <32 x float> %values, %scale
  %bits = bitcast <32 x float> %positions to <32 x i32>
  %sizes = and <32 x i32> %bits, splat (i32 u0x7FFFFFFF)
  %new_peaks = call <32 x i32> @llvm.smax.v32i32(<32 x i32> %peaks, <32 x i32> %sizes)

  %wide = call <32 x i32> @nearest(<32 x i32> %sizes)
  %unsigned = trunc <32 x i32> %wide to <32 x i8>
  %is_negative = icmp slt <32 x i32> %bits, zeroinitializer
  %signs = select <32 x i1> %is_negative, <32 x i8> splat (i8 -128), <32 x i8> zeroinitializer
  %new = or <32 x i8> %unsigned, %signs

  %old_at = getelementptr [32 x i8], ptr %old_codes, i64 %index
  %old = load <32 x i8>, ptr %old_at, align 1
  %old_sizes = and <32 x i8> %old, splat (i8 u0x7F)
  %was_zero = icmp eq <32 x i8> %old_sizes, zeroinitializer
  %is_zero = fcmp oeq <32 x float> %values, zeroinitializer
  %stays = and <32 x i1> %was_zero, %is_zero
  %codes = select <32 x i1> %stays, <32 x i8> %old, <32 x i8> %new

  %out_at = getelementptr [32 x i8], ptr %out, i64 %index
  store <32 x i8> %codes, ptr %out_at, align 1
  %next = add i64 %index, 1
  %is_done = icmp eq i64 %next, %count
  br i1 %is_done, label %done, label %vector
done:
  %peak_bits = call i32 @llvm.vector.reduce.smax.v32i32(<32 x i32> %new_peaks)
  %is_held = icmp slt i32 %peak_bits, $reach_bits
  %result = zext i1 %is_held to i32
  ret i32 %result
}
