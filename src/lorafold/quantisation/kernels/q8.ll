; Decodes and encodes Q8_0 in LLVM's assembly language, with a block of 32 values as one vector.
; A stored block is a float16 scale and 32 signed bytes. Each function takes at least one block.

%Block = type <{ half, [32 x i8] }>

declare i32 @llvm.vector.reduce.umax.v32i32(<32 x i32>)
declare i1 @llvm.vector.reduce.and.v32i1(<32 x i1>)
declare <32 x float> @llvm.roundeven.v32f32(<32 x float>)

; Returns a vector in which every value is that number.
define internal <32 x float> @repeated(float %number) alwaysinline {
  %first = insertelement <32 x float> poison, float %number, i32 0
  %all = shufflevector <32 x float> %first, <32 x float> poison, <32 x i32> zeroinitializer
  ret <32 x float> %all
}

; Returns the values of the stored block that has that index.
define internal <32 x float> @decoded(ptr %blocks, i64 %index) alwaysinline {
  %scale_at = getelementptr %Block, ptr %blocks, i64 %index, i32 0
  %codes_at = getelementptr %Block, ptr %blocks, i64 %index, i32 1
  %half = load half, ptr %scale_at, align 1
  %codes = load <32 x i8>, ptr %codes_at, align 1
  %scale = fpext half %half to float
  %scales = call <32 x float> @repeated(float %scale)
  %levels = sitofp <32 x i8> %codes to <32 x float>
  %values = fmul <32 x float> %levels, %scales
  ret <32 x float> %values
}

; Writes the values of the blocks, and returns 1.
define i32 @decode(i64 %count, ptr %blocks, ptr %out) {
start:
  br label %block
block:
  %index = phi i64 [0, %start], [%next, %block]
  %values = call <32 x float> @decoded(ptr %blocks, i64 %index)
  %out_at = getelementptr [32 x float], ptr %out, i64 %index
  store <32 x float> %values, ptr %out_at, align 4
  %next = add i64 %index, 1
  %is_done = icmp eq i64 %next, %count
  br i1 %is_done, label %done, label %block
done:
  ret i32 1
}

; Writes the blocks that llama.cpp makes of the target, and returns 1. It gives up and returns 0
; at a block that still has its old values, or whose scale is not finite in float16.
define i32 @encode(i64 %count, ptr %target, ptr %old_blocks, ptr %out) {
start:
  br label %check
check:
  %index = phi i64 [0, %start], [%next, %write]
  %values_at = getelementptr [32 x float], ptr %target, i64 %index
  %values = load <32 x float>, ptr %values_at, align 4
  %old_values = call <32 x float> @decoded(ptr %old_blocks, i64 %index)
  %are_same = fcmp oeq <32 x float> %values, %old_values
  %is_unmoved = call i1 @llvm.vector.reduce.and.v32i1(<32 x i1> %are_same)

  ; Magnitudes are in the same order as their bits, with NaN above them all.
  %bits = bitcast <32 x float> %values to <32 x i32>
  %sizes = and <32 x i32> %bits, splat (i32 u0x7FFFFFFF)
  %peak_bits = call i32 @llvm.vector.reduce.umax.v32i32(<32 x i32> %sizes)
  %peak = bitcast i32 %peak_bits to float
  %scale = fdiv float %peak, 127.0
  %overflows = fcmp uge float %scale, 65520.0  ; which is true of NaN too
  %is_unusual = or i1 %is_unmoved, %overflows
  br i1 %is_unusual, label %give_up, label %write
write:
  %quotient = fdiv float 1.0, %scale
  %is_infinite = fcmp oeq float %quotient, 0x7FF0000000000000
  %inverse = select i1 %is_infinite, float 0.0, float %quotient
  %inverses = call <32 x float> @repeated(float %inverse)
  %positions = fmul <32 x float> %values, %inverses
  %levels = call <32 x float> @llvm.roundeven.v32f32(<32 x float> %positions)
  %codes = fptosi <32 x float> %levels to <32 x i8>
  %half = fptrunc float %scale to half

  %scale_at = getelementptr %Block, ptr %out, i64 %index, i32 0
  %codes_at = getelementptr %Block, ptr %out, i64 %index, i32 1
  store half %half, ptr %scale_at, align 1
  store <32 x i8> %codes, ptr %codes_at, align 1
  %next = add i64 %index, 1
  %is_done = icmp eq i64 %next, %count
  br i1 %is_done, label %done, label %check
done:
  ret i32 1
give_up:
  ret i32 0
}
